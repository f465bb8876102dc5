"""Post-train language models from one recipe."""
