"""Estimate the memory and disk that a stage needs, before it runs."""
