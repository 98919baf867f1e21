"""Users, their rules, and Message VPNs. Loaded only when the settings name any."""
