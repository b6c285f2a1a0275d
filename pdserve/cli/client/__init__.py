"""How `pdctl` finds a router and calls its APIs."""
