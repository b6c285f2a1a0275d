"""`--workers`: more processes that accept connections from the router's one socket.

A worker serves the model's routes, with its own links to the nodes. Whatever a router has only one of stays in the
first process: its leadership, the admin API, the sums of the metrics and the accounts. A worker reaches those through
the gRPC services in proto/worker.proto.
"""
