"""Decides who may call the API, and how much: keys, rate limits, CORS and the memory that requests hold."""
