"""The HTTP API, text in and out, placement and stream recovery. Internal."""
