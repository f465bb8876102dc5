"""The Prefect flows that run a recipe once or on a schedule, and the servers behind `burnish ui`."""
