"""Rewards and statistics."""
