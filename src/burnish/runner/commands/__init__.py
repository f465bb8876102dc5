"""What the commands other than `run` do. The parsing and printing is in `burnish.cli`."""
