"""Everything that talks to DVC: the plan, freshness, the cache, remotes and recovery after a kill."""
