"""The router's listening socket, and the limits on its connections."""
