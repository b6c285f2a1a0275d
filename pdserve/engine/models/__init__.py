"""Models as data: `config.py` reads a `ModelSpec`, `loader.py` gives it weights, and `decoder.py` runs it."""
