"""What every kind of neighbour shares: spool, interest, window and stamp."""
