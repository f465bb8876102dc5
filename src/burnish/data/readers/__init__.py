"""Read files and Hub datasets into records."""
