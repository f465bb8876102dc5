"""Pages for people to read: model cards, a run's report, and the comparison of two runs."""
