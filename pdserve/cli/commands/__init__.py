"""The commands of `pdctl`. Each is listed in `pdserve/cli/app.py`."""
