"""Helpers for files, text, secrets, retries and servers, which know nothing of training."""
