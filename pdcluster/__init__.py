"""What routers and nodes share: wire types, the registry, settings and block hashes. Internal."""
