"""The one training routine, and the adapters that put TRL's trainers on it."""
