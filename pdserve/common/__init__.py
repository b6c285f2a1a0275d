"""What routers and nodes share: wire types, the registry, settings and block hashes. This package is internal."""

import os

# gRPC reads these when it is imported. Its own log repeats, at length, errors that we report in a line, and
# its fork handlers are of no use to processes that only ever fork in order to exec.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
