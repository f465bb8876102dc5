"""How much of the machine's CPU this process may use."""


def usable_cores() -> int:
    """Return the number of cores that this process may run on, within a container's CPU limit."""
    import joblib

    return joblib.cpu_count()
