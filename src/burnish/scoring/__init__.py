"""Score completions with reward functions, reward models and judges, and run tools."""
