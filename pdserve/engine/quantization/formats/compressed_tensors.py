"""compressed-tensors, which llm-compressor writes. Its config has groups of layers, each with a scheme of its own."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.engine.models.options import Count, Options
from pdserve.engine.quantization.matrix import FP4_GROUP, Activations, Kind, Quantized
from pdserve.engine.quantization.stored import Stored, unpack, unsigned

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_KINDS: dict[tuple[str, int], Kind] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8", ("float", 4): "fp4"}
_EVERY_LAYER = "Linear"


@dataclass(frozen=True)
class _Group:
    targets: tuple[str, ...]
    kind: Kind
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None is all
    symmetric: bool
    activations: Activations | None

    def read(self, layer: Stored) -> Quantized:
        layer.skip("weight_shape", "input_scale", "input_zero_point", "input_global_scale")
        if self.kind == "fp4":
            if (divisor := layer.scales("weight_global_scale").item()) <= 0:
                raise UserError(f"the checkpoint's {layer.name}.weight_global_scale is not positive")
            return layer.nvfp4("weight_packed", 1 / divisor)
        outputs = layer.outputs
        inputs = layer.inputs
        bits = 4 if self.kind == "int4" else 8
        rows = self.block[0] or outputs
        columns = self.block[1] or inputs
        scales = layer.block_scales("weight_scale", rows, columns)
        groups = layer.runs(columns)
        # Where inputs were not reordered, some versions store a list of -1.
        if "weight_g_idx" in layer and (layer.codes("weight_g_idx", "I32", inputs) != -1).any():
            groups = layer.listed_groups("weight_g_idx", scales.shape[1])
        if self.symmetric:
            layer.skip("weight_zero_point")
        if self.kind == "fp8":
            matrix = Quantized("fp8", layer.codes("weight", "F8_E4M3", outputs, inputs), scales)
        else:
            if "weight_packed" in layer:
                codes = unpack(layer.codes("weight_packed", "I32", outputs, -(-inputs * bits // 32)), bits, inputs)
            else:
                codes = _from_zero(layer.codes("weight", "I8", outputs, inputs), bits)
            matrix = unsigned(
                bits, codes, scales, None if self.symmetric else _zeros(layer, bits, rows, scales.shape[1])
            )
        return layer.cut(replace(matrix, activations=self.activations), groups)


@dataclass(frozen=True)
class CompressedTensors:
    methods: ClassVar[tuple[str, ...]] = ("compressed-tensors", "compressed_tensors")
    marks: ClassVar[tuple[str, ...]] = ("weight_scale",)

    groups: tuple[_Group, ...]

    @classmethod
    def parse(cls, options: Options) -> "CompressedTensors":
        options.require({"transform_config": ({},), "quantization_status": ("compressed", "frozen")})
        options.within("sparsity_config").require({"format": ("dense",)})
        options.require({"format": (*_LAYOUTS, "mixed-precision", "dense")})
        listed = options.within("config_groups")
        groups = tuple(_parse_group(listed.within(name)) for name in options.read("config_groups", dict[str, Any], {}))
        if groups:  # A checkpoint that has only KV scales calls itself dense.
            options.require({"format": (*_LAYOUTS, "mixed-precision")})
        return cls(groups)

    @property
    def scheme(self) -> str | None:
        if not self.groups:
            return None
        group = self.groups[0]
        if group.kind == "fp8":
            return "block_wise_fp8" if group.block[1] else "fp8"
        return {"int4": "wint4", "fp4": "nvfp4", "int8": "w8a8" if group.activations else "wint8"}[group.kind]

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.scheme is None else (self.scheme, "fp8") if "fp8" in self.scheme else (self.scheme,)

    def read(self, layer: Stored) -> Quantized:
        """A layer's own name comes before a pattern, and a pattern before its class."""
        owners = {target: group for group in self.groups for target in group.targets}
        patterns = [name for name in sorted(owners) if name.startswith("re:") and re.match(name[3:], layer.name)]
        for target in (layer.name, *patterns, _EVERY_LAYER):
            if target in owners:
                return owners[target].read(layer)
        raise UserError(f"the checkpoint's {layer.name} is quantized, but no targets in config.json include it")


def _parse_group(options: Options) -> _Group:
    options.require({"format": _LAYOUTS, "output_activations": ()})
    options.read("weights", dict[str, Any])
    targets = options.read("targets", tuple[str, ...])
    weights = options.within("weights")
    try:
        for target in targets:
            re.compile(target[3:] if target.startswith("re:") else "")
    except re.error:
        options.refuse("targets")
    kind = _kind(weights)
    strategy = weights.read("strategy", str, "group" if weights.optional("group_size", int) else "tensor")
    weights.require({"dynamic": (False,), "symmetric": (True,) if kind.startswith("fp") else (True, False)})
    if kind == "fp4":
        weights.require({"strategy": ("tensor_group",), "group_size": (FP4_GROUP,)})
    else:
        weights.require({"strategy": ("tensor", "channel", "group", "block")})
    block: tuple[int | None, int | None] = (None if strategy == "tensor" else 1, None)
    if strategy == "block":
        block = weights.read("block_structure", tuple[Count, Count])
    elif strategy == "group" and weights.index("group_size", 0, least=-1) != -1:
        block = 1, weights.count("group_size")
    activations: Activations | None = None
    if options.optional("input_activations", dict[str, Any]):
        if _kind(options.within("input_activations")) != kind or kind == "int4":
            options.refuse("input_activations")
        activations = None if kind == "fp4" else kind
    return _Group(targets, kind, block, weights.read("symmetric", bool, True), activations)


def _kind(options: Options) -> Kind:
    options.require({"type": ("int", "float"), "num_bits": (4, 8)})
    return _KINDS[options.read("type", str, "int"), options.count("num_bits", 8)]


def _from_zero(signed: Any, bits: int) -> Any:
    return signed.view(np.uint8) + (1 << bits - 1) & (1 << bits) - 1


def _zeros(layer: Stored, bits: int, rows: int, count: int) -> Any:
    """-> [out, group]. They may be packed like the codes, but along the outputs."""
    shape = layer.shape("weight_zero_point")
    blocks = ceil_div(layer.outputs, rows)
    if len(shape) == 2 and shape[0] < blocks:
        words = layer.codes("weight_zero_point", "I32", -(-blocks * bits // 32), count)
        zeros = unpack(words.T, bits, blocks).T
    else:
        wanted = shape if blocks * count == 1 == np.prod(shape) else (blocks, count)
        zeros = _from_zero(layer.codes("weight_zero_point", "I8", *wanted).reshape(blocks, count), bits)
    return zeros[np.arange(layer.outputs) // rows]
