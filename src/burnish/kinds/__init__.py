"""What a stage kind is, and where kinds are found."""
