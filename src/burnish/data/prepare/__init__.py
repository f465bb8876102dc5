"""Turn sources into a dataset: split, deduplicate, decontaminate and mix."""
