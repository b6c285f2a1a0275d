"""compressed-tensors, which llm-compressor writes. Its config lists groups of layers, each with its own scheme."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.engine.models.options import Count, Options
from pdserve.engine.quantization.formats.stored_layer import Array, StoredLayer, from_unsigned, num_words, unpack
from pdserve.engine.quantization.matrix import FP4_GROUP, Activations, Kind, Quantized

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_KINDS: dict[tuple[str, int], Kind] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8", ("float", 4): "fp4"}
# A target is a layer's name, a regular expression with this prefix, or the class that every linear layer has.
_PATTERN_PREFIX = "re:"
_LINEAR_CLASS = "Linear"

# The rows and the columns that share a scale. None means all of them.
_Block = tuple[int | None, int | None]


@dataclass(frozen=True)
class _ConfigGroup:
    targets: tuple[str, ...]
    kind: Kind
    block: _Block
    symmetric: bool
    activations: Activations | None

    def read(self, layer: StoredLayer) -> Quantized:
        layer.skip("weight_shape", "input_scale", "input_zero_point", "input_global_scale")
        if self.kind == "fp4":
            global_scale = layer.scales("weight_global_scale").item()
            if global_scale <= 0:
                raise UserError(f"the checkpoint's {layer.name}.weight_global_scale is not positive")
            return layer.nvfp4("weight_packed", factor=1 / global_scale)

        block_rows = self.block[0] or layer.outputs
        block_columns = self.block[1] or layer.inputs
        scales = layer.block_scales("weight_scale", block_rows, block_columns)
        num_groups = scales.shape[1]
        # Where the inputs were not reordered, some versions store a list of -1.
        if "weight_g_idx" in layer and (layer.array("weight_g_idx", "I32", (layer.inputs,)) != -1).any():
            groups = layer.listed_groups("weight_g_idx", num_groups)
        else:
            groups = layer.contiguous_groups(block_columns)
        if self.symmetric:
            layer.skip("weight_zero_point")

        if self.kind == "fp8":
            matrix = Quantized("fp8", layer.array("weight", "F8_E4M3", (layer.outputs, layer.inputs)), scales)
        else:
            bits = 4 if self.kind == "int4" else 8
            codes = _read_integer_codes(layer, bits)
            zeros = None if self.symmetric else _read_zero_points(layer, bits, block_rows, num_groups)
            matrix = from_unsigned(bits, codes, scales, zeros)
        return layer.shard(replace(matrix, activations=self.activations), groups)


@dataclass(frozen=True)
class CompressedTensors:
    methods: ClassVar[tuple[str, ...]] = ("compressed-tensors", "compressed_tensors")
    marker_tensors: ClassVar[tuple[str, ...]] = ("weight_scale",)

    groups: tuple[_ConfigGroup, ...]

    @classmethod
    def parse(cls, options: Options) -> "CompressedTensors":
        options.require({"transform_config": ({},), "quantization_status": ("compressed", "frozen")})
        options.within("sparsity_config").require({"format": ("dense",)})
        options.require({"format": (*_LAYOUTS, "mixed-precision", "dense")})
        listed = options.within("config_groups")
        groups = tuple(_parse_group(listed.within(name)) for name in options.read("config_groups", dict[str, Any], {}))
        # Only a checkpoint that has nothing but KV scales may call itself dense.
        if groups:
            options.require({"format": (*_LAYOUTS, "mixed-precision")})
        return cls(groups)

    @property
    def scheme(self) -> str | None:
        if not self.groups:
            return None
        group = self.groups[0]
        if group.kind == "fp8":
            return "block_wise_fp8" if group.block[1] else "fp8"
        if group.kind == "int8":
            return "w8a8" if group.activations else "wint8"
        return "wint4" if group.kind == "int4" else "nvfp4"

    @property
    def aliases(self) -> tuple[str, ...]:
        if self.scheme is None:
            return ()
        return (self.scheme, "fp8") if self.scheme == "block_wise_fp8" else (self.scheme,)

    def read(self, layer: StoredLayer) -> Quantized:
        """A target that names the layer takes precedence over a pattern, and a pattern over the layer's class."""
        group_by_target = {target: group for group in self.groups for target in group.targets}
        # In a multimodal checkpoint, targets have the longer names of its language model's layers.
        stored_name = layer.checkpoint.stored_name(f"{layer.name}.weight_scale").removesuffix(".weight_scale")
        matching_patterns = [
            target
            for target in sorted(group_by_target)
            if target.startswith(_PATTERN_PREFIX) and re.match(target.removeprefix(_PATTERN_PREFIX), stored_name)
        ]
        for target in (stored_name, *matching_patterns, _LINEAR_CLASS):
            if target in group_by_target:
                return group_by_target[target].read(layer)
        raise UserError(f"the checkpoint's {layer.name} is quantized, but no targets in config.json include it")


def _parse_group(options: Options) -> _ConfigGroup:
    options.require({"format": _LAYOUTS, "output_activations": ()})
    options.read("weights", dict[str, Any])  # This refuses a group that has no weights.
    targets = options.read("targets", tuple[str, ...])
    for target in targets:
        if target.startswith(_PATTERN_PREFIX):
            try:
                re.compile(target.removeprefix(_PATTERN_PREFIX))
            except re.error:
                options.refuse("targets")

    weights = options.within("weights")
    kind = _parse_kind(weights)
    weights.require({"dynamic": (False,), "symmetric": (True,) if kind.startswith("fp") else (True, False)})
    block = _parse_block(weights, kind)
    activations: Activations | None = None
    if options.optional("input_activations", dict[str, Any]):
        if _parse_kind(options.within("input_activations")) != kind or kind == "int4":
            options.refuse("input_activations")
        activations = None if kind == "fp4" else kind
    symmetric = weights.read("symmetric", bool, True)
    return _ConfigGroup(targets=targets, kind=kind, block=block, symmetric=symmetric, activations=activations)


def _parse_kind(options: Options) -> Kind:
    options.require({"type": ("int", "float"), "num_bits": (4, 8)})
    return _KINDS[options.read("type", str, "int"), options.count("num_bits", 8)]


def _parse_block(weights: Options, kind: Kind) -> _Block:
    strategy = weights.read("strategy", str, "group" if weights.optional("group_size", int) else "tensor")
    if kind == "fp4":
        weights.require({"strategy": ("tensor_group",), "group_size": (FP4_GROUP,)})
    else:
        weights.require({"strategy": ("tensor", "channel", "group", "block")})
    if strategy == "tensor":
        return None, None
    if strategy == "block":
        block: _Block = weights.read("block_structure", tuple[Count, Count])
        return block
    if strategy == "group" and weights.index("group_size", 0, minimum=-1) != -1:
        return 1, weights.count("group_size")
    return 1, None


def _read_integer_codes(layer: StoredLayer, bits: int) -> Array:
    """Returns unsigned codes, [out, in]."""
    if "weight_packed" in layer:
        words = layer.array("weight_packed", "I32", (layer.outputs, num_words(layer.inputs, bits)))
        return unpack(words, bits, layer.inputs)
    return _to_unsigned(layer.array("weight", "I8", (layer.outputs, layer.inputs)), bits)


def _read_zero_points(layer: StoredLayer, bits: int, block_rows: int, num_groups: int) -> Array:
    """Returns unsigned zero points, [out, group]. They may be stored packed like the codes, but along the outputs."""
    stored_shape = layer.shape("weight_zero_point")
    num_blocks = ceil_div(layer.outputs, block_rows)
    is_packed = len(stored_shape) == 2 and stored_shape[0] < num_blocks
    if is_packed:
        words = layer.array("weight_zero_point", "I32", (num_words(num_blocks, bits), num_groups))
        zeros = unpack(words.T, bits, num_blocks).T
    else:
        # A single zero point may be stored with any number of axes.
        is_single = num_blocks * num_groups == 1 and math.prod(stored_shape) == 1
        signed = layer.array("weight_zero_point", "I8", stored_shape if is_single else (num_blocks, num_groups))
        zeros = _to_unsigned(signed.reshape(num_blocks, num_groups), bits)
    return zeros[np.arange(layer.outputs) // block_rows]


def _to_unsigned(signed: Array, bits: int) -> Array:
    middle_code = 1 << (bits - 1)
    return (signed.view(np.uint8) + middle_code) & ((1 << bits) - 1)
