"""The way from a parsed request to its running choices. Every protocol uses it."""
