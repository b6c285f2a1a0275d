"""The router: the HTTP API, text in and out, placement, stream recovery and scaling. This package is internal."""
