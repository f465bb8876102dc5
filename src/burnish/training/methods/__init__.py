"""One trainer for each training method."""
