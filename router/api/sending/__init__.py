"""Sends an answer to the client, whole or as server-sent events. Every protocol uses it."""
