"""The built-in stage kinds, one in each module."""
