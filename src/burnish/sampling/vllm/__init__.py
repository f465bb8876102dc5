"""Start and call vLLM, either in the stage's process or as a server."""
