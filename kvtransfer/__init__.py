"""Moves blocks between pools."""
