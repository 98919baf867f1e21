"""The turn, routing, and the points at which features attach."""
