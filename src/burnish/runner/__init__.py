"""Run a recipe: plan it, find what is stale, and run each job under DVC."""
