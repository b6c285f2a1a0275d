"""Keeps each request's stream of tokens alive, across nodes and their failures."""
