"""Per-row scores, their confidence intervals and their tables."""
