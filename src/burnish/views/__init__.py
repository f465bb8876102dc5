"""What people read of models and runs: cards, the report, comparisons."""
