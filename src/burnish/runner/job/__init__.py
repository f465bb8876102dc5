"""The process that computes one job, which is one node of the graph."""
