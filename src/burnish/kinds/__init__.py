"""The interface of a stage kind, the base classes that kinds share, and the registry that finds them."""
