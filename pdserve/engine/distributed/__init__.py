"""Tensor parallelism, in which a node's engine is one process for each rank.

Rank 0 is the leader, and the others are its followers. The leader runs the engine with a backend and blocks that pass
each call on to the followers, so the engine and the scheduler know nothing of ranks.
"""
