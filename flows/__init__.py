"""Prefect flows that run a recipe once, on a schedule or within your own flow, and `burnish ui`."""
