"""The built-in stage kinds, one a module."""
