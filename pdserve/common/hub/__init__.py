"""Finds and downloads a model's files."""
