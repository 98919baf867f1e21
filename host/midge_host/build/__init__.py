"""Compiles Midge for a board, and freezes it into a MicroPython image."""
