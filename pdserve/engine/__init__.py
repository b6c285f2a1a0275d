"""The scheduler, blocks, models and backends. Internal."""
