"""Turns generated tokens into the text that a client is shown."""
