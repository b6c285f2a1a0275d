"""Capacity planning for `pdctl plan`: which layout serves a load on the fewest GPUs, by simulation."""
