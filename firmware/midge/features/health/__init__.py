"""What a node says about itself under $SYS."""
