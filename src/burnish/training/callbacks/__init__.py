"""Trainer callbacks for checkpoints, validation with early stopping, and progress."""
