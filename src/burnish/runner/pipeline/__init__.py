"""Run a recipe or its variants: find the stale jobs, and run them in order."""
