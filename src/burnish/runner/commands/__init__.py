"""The work of the commands other than `run`. Their parsing and printing are in `burnish.cli`."""
