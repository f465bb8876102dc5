"""The forward pass that computes each distinct prefix of a batch once."""
