"""The shipped recipes. A folder named after a recipe holds its data and scripts."""
