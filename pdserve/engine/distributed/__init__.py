"""Tensor parallelism: a node's engine as one process for each rank.

Rank 0, the leader, runs the engine's loop against a backend and blocks that pass each call on to the followers. So
the loop and the scheduler never learn of ranks.
"""
