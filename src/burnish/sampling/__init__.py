"""Generate completions, with the built-in sampler or with vLLM."""
