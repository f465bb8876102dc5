"""Stop processes cleanly, and pass events between them."""
