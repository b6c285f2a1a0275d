"""Draws the tensors of tiny checkpoints from a seed, and writes them. This needs only NumPy."""

import json
import struct
import zlib
from functools import cache

import numpy as np

VOCAB = 256
EOS = 2

# The mean and the standard deviation of the tensors whose names end so.
_DISTRIBUTIONS = {
    "norm.weight": (1, 0.2),
    "norm.0.weight": (1, 0.2),
    "correction_bias": (0, 0.05),  # This changes some of the router's choices, but does not make them all.
    "bias": (0, 0.2),
    "embed_tokens.weight": (0, 0.2),
}
_STORED_TYPES = {np.dtype(np.float32): "F32", np.dtype(np.uint8): "U8"}


def draw_tensors(shapes, seed=0, distributions=None):
    """Returns the BF16 bits of each tensor. They are copies, which a test may alter."""
    by_suffix = [*(distributions or {}).items(), *_DISTRIBUTIONS.items()]
    tensors = {}
    for key, shape in shapes.items():
        # A matrix is strong enough that the output depends on every block of the context.
        default = (0, 1.3 / np.sqrt(shape[-1]) if len(shape) > 1 else 1)
        mean, std = next((found for suffix, found in by_suffix if key.endswith(suffix)), default)
        tensors[key] = _draw_once(key, shape, seed, mean, std).copy()
    return tensors


@cache
def _draw_once(key, shape, seed, mean, std):
    # RandomState's stream is frozen, so the weights stay those that the reference was made with.
    values = np.random.RandomState(zlib.crc32(key.encode(), seed)).standard_normal(shape)
    return to_bfloat16(mean + std * values)


def to_bfloat16(values):
    """Returns the bits, truncated and not rounded."""
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def save_bfloat16(path, tensors, stored_as="BF16"):
    """`tensors` hold the bits as uint16, or are of FP32 or uint8. The safetensors library cannot write such bits."""
    header = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, bits in tensors.items():
        dtype = _STORED_TYPES.get(bits.dtype, stored_as)
        header[key] = {"dtype": dtype, "shape": bits.shape, "data_offsets": [offset, offset + bits.nbytes]}
        offset += bits.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + b"".join(bits.tobytes() for bits in tensors.values()))


def mlp_shapes(name, hidden, width):
    """Returns the shapes of a gated MLP's matrices, by the names of their modules."""
    return {
        f"{name}.gate_proj": (width, hidden),
        f"{name}.up_proj": (width, hidden),
        f"{name}.down_proj": (hidden, width),
    }
