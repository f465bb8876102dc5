"""Read files and Hub datasets into records.

Start at `read.py`. It asks `files.py` for a source's files, each of which `json.py`, `tables.py`, `text.py` or
`arrow.py` cuts into raw rows. `normalize.py` then turns each row into a record, with the help of:

- `vendors.py`, `expressions.py` and `columns.py`, which find the columns that hold its parts;
- `messages.py`, `parts.py` and `masks.py`, which read a conversation;
- `images.py`, which checks and stores its images;
- `cells.py`, which parses single values.

`hints.py` warns about columns that are left unused. `image_folders.py` finds the folders that DVC must watch.
"""
