"""Read users' files into records, prepare datasets from them, and tokenise those."""
