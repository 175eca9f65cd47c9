"""Losses built on the families."""
