"""Track runs and released models: in MLflow, in the workspace's history, and in the champion's record.

Nothing logs a run to MLflow directly. A run appends events to a file (`journal`), and a separate process (`shipper`)
sends them on, so a run does not depend on MLflow being up.
"""
