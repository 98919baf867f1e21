"""Looks after a board from afar: its files, a change to them, and its log."""
