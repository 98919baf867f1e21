"""What the commands that talk to a running node share: options, a connection, and display."""
