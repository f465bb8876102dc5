"""Keep programs working that were written against the first release."""
