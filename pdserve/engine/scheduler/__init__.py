"""Decides what runs in each step. It does no I/O, reads no clock and imports no tensor library."""
