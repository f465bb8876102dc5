"""The command line. Each command parses its arguments, calls `burnish.runner` and prints the result.

Commands import what they need only when they run, so that --help is quick.
"""
