"""Record runs in MLflow and in the workspace's history."""
