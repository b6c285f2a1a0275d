"""The load generator, the simulator, capacity plans, profile fitting and their reports. Internal."""
