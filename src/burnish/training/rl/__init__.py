"""What the online methods share: rollouts, and syncing weights to vLLM."""
