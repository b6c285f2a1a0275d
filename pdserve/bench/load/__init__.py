"""The load generator and the trace readers behind `pdctl bench`."""
