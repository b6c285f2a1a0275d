"""Runs a node as a child process of `pdctl`."""

from pdserve.common.runtime.process import read_parent_config, run_to_exit
from pdserve.node.config import NodeConfig
from pdserve.node.node import run_node

if __name__ == "__main__":
    run_to_exit(run_node(read_parent_config(NodeConfig)))
