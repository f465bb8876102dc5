"""Read files and Hub datasets into records.

Start at `read.py`. It asks `files.py` for a source's files, each of which `json.py`, `tables.py`, `text.py` or
`arrow.py` cuts into raw rows. `normalize.py` then turns each row into a record, with the help of `columns.py`,
`messages.py` and `cells.py`.
"""
