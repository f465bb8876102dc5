"""The command line: commands parse, call and print, and import lazily."""
