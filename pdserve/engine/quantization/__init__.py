"""Quantized weights.

`schemes` quantizes float weights as they load, and `formats` reads checkpoints that are quantized already. Both produce
a `Quantized`, which `matrix` defines and a backend packs for its kernels.
"""
