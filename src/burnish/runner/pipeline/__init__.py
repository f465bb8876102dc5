"""Run a whole recipe or its variants, by scheduling the stale jobs."""
