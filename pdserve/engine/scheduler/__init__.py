"""Decides what runs and who holds which blocks. Pure: no I/O, no clock and no tensor library."""
