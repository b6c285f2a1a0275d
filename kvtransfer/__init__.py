"""Moves blocks of opaque bytes between the pools of different processes, over the best path that each pair has.

`Agent` is the entry point. `CudaPool` is in `kvtransfer.cuda`, because importing it imports PyTorch.
"""

from kvtransfer.agent import Agent
from kvtransfer.errors import TransferError
from kvtransfer.pool import PROBE_BLOCKS, HostPool, Pool
from kvtransfer.route import Transfer
from kvtransfer.swap import SwapSpace
from kvtransfer.transports import describe_environment

__all__ = [
    "PROBE_BLOCKS",
    "Agent",
    "HostPool",
    "Pool",
    "SwapSpace",
    "Transfer",
    "TransferError",
    "describe_environment",
]
