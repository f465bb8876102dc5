"""Read a recipe file, and turn it into a graph of jobs and its dvc.yaml."""
