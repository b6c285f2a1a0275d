"""Quantized weights. `schemes` make them at load time and `formats` read them, both as `matrix` describes them."""
