"""The names of MLflow's tags and params that several modules use."""

DESCRIPTION = "mlflow.note.content"  # a tag with the Markdown at the top of a run's page
STAGE = "burnish.stage"  # a tag that only a job's run has
CHANGED = "changed"  # a param of a pipeline's run, which says in words how it differs from the run before
