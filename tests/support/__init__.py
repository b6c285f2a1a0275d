"""Servers and files that tests of every package share."""
