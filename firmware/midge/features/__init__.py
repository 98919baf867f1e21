"""The optional parts of a node. Each takes a node, and none imports another."""
