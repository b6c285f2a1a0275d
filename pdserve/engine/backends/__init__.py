"""The backends, which run steps on a device. `base.py` says what one provides, and lists them."""
