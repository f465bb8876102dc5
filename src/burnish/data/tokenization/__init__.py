"""Turn records into token ids and labels, with the model's chat template."""
