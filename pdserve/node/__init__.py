"""The node process: hosts one engine and both roles, and registers itself. Internal."""
