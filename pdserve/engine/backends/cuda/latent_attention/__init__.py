"""Latent attention on a GPU. `kernel.py` divides a step between its two forms, `absorbed.py` and `expanded.py`."""
