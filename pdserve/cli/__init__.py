"""The command line: starts processes, calls the admin API, prints. Its Python names are internal."""
