"""The engine: its scheduler, KV cache, models and backends. Internal."""
