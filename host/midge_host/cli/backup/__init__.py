"""Moves a board's settings, application and store to an archive, and on to a replacement."""
