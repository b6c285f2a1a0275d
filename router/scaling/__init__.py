"""Brings the cluster to the wanted counts: by changing roles first, and only then by adding or removing nodes."""
