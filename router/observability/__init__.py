"""Metrics, events, the cluster's status and the live page."""
