"""Scores row by row, their confidence intervals, and tables of them."""
