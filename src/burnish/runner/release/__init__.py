"""Keep the champion's record, its weights and MLflow's registry in agreement.

The champion is the model that a `promote` stage (a "gate") has released last, unless it was rolled back. It is kept
in three places:

- The record, champions/NAME.json, is tracked by git and is the source of truth. See `burnish.tracking.champions`.
- DVC's cache holds the files of each version, under the hashes in the record.
- MLflow's registry holds a copy of both, for people to browse and for other tools to load.
"""
