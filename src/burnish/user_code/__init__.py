"""Load the user's Python files, and find the modules and scripts that a stage reads."""
