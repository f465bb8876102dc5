"""From a recipe file to a graph of steps and its dvc.yaml."""
