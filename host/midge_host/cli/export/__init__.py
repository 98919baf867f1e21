"""Writes messages to CSV or JSON Lines files, from a store folder or from running boards."""
