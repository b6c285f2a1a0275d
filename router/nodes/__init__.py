"""The router's view of the nodes, and the placement of sequences on them."""
