"""The backends, which run steps on a device."""
