"""What every process needs from its host: logging, signals, resource limits and tracing."""
