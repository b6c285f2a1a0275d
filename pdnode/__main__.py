"""A node as a child of `pdctl up`."""

from pdcluster.process import read_parent_config, run_to_exit
from pdnode.config import NodeConfig
from pdnode.node import run_node

if __name__ == "__main__":
    run_to_exit(run_node(read_parent_config(NodeConfig)))
