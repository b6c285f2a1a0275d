"""The gated delta rule on an NVIDIA GPU. `layers/gated_delta.py` has its formulas, and the layout of a state."""
