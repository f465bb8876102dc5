"""Planning, freshness, and running one stage under DVC."""
