"""The families that are built around other families."""
