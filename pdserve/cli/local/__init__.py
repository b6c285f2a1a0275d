"""Runs nodes as child processes on this machine."""
