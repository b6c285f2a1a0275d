"""`--workers`: more processes that accept from the router's one socket.

A worker serves the model's routes, with links of its own to the nodes. Whatever a router has only one of stays in the
first process: its leadership, the admin API, the metrics' sums and the accounts.
"""
