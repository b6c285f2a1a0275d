"""Turns a request's body into a checked request. Every protocol uses it."""
