"""The `pdctl` command, which starts processes and calls a router's APIs. Its Python names are not public."""
