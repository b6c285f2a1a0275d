"""Loads experts in GPT-OSS's layout, as floats, quantized by a scheme, or in MXFP4.

One tensor holds a projection of all of a layer's experts, and gate and up alternate along its outputs. Floats are
stored as [expert, in, out], and MXFP4 as [expert, out, group, byte]. The backends get the gate's rows first.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.engine.layers.moe import InterleavedExpertsTarget
from pdserve.engine.layers.ops import PLAIN_EXPERTS, ExpertEpilogue, Experts, Tensor
from pdserve.engine.layers.weights import WHOLE, WeightMap
from pdserve.engine.models.checkpoint import Checkpoint, Source, Tensors
from pdserve.engine.quantization import mxfp4
from pdserve.engine.quantization.choice import Quantization
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.mxfp4 import GROUP_SIZE, MXFP4, Mxfp4
from pdserve.engine.quantization.schemes import SCHEMES

_NAN_EXPONENT = 255


class ExpertsFactory(Tensors, Codes, Protocol):
    """How a backend puts a layer's experts into the form that its operations take."""

    def make_experts(
        self, gates: list[Tensor], ups: list[Tensor], downs: list[Tensor], epilogue: ExpertEpilogue = PLAIN_EXPERTS
    ) -> Experts:
        """Takes one [out, in] matrix of each kind for each expert."""

    def make_quantized_experts(
        self, gate_ups: list[Quantized], downs: list[Quantized], epilogue: ExpertEpilogue = PLAIN_EXPERTS
    ) -> Experts:
        """Takes two matrices for each expert. Those in a list have one form, but each has its own column order."""

    def make_mxfp4_experts(self, gate_ups: list[Mxfp4], downs: list[Mxfp4], epilogue: ExpertEpilogue) -> Experts: ...


def load_interleaved_experts(
    target: InterleavedExpertsTarget,
    maps: list[WeightMap],
    *,
    source: Source,
    quantization: Quantization,
    factory: ExpertsFactory,
) -> Experts:
    gate_up, gate_up_bias, down, down_bias = maps
    is_stored_in_mxfp4 = f"{gate_up.name}_blocks" in source
    if is_stored_in_mxfp4 and not (quantization.format and quantization.format.scheme == MXFP4):
        raise UserError(f"the checkpoint has {gate_up.name}_blocks, for which config.json has no quantization_config")

    _, width, hidden_size = down.shape
    first, end, _ = down.columns.indices(width)
    local_width = slice(first, end)
    if is_stored_in_mxfp4 or quantization.scheme == MXFP4:
        mxfp4.require_whole_groups(hidden_size)
        local_width = _cut_between_groups(local_width, width)

    reader = _Reader(source, factory, experts=gate_up.rows, local_width=local_width)
    epilogue = ExpertEpilogue(
        activation=target.activation,
        gate_up_bias=reader.read_gate_up_bias(gate_up_bias),
        down_bias=source.read(down_bias.name, down_bias.shape, (down_bias.rows,)) if down_bias.is_local else None,
    )
    source.skip([down_bias.name])

    if is_stored_in_mxfp4:
        return factory.make_mxfp4_experts(reader.read_mxfp4_gate_ups(gate_up), reader.read_mxfp4_downs(down), epilogue)
    gate_ups = reader.read_gate_ups(gate_up)
    if not quantization.scheme:
        halves = [matrix.chunk(2) for matrix in gate_ups]
        downs = [factory.adopt(matrix[:, local_width]) for matrix in reader.read_whole_downs(down)]
        return factory.make_experts([gate for gate, _ in halves], [up for _, up in halves], downs, epilogue)

    # Whole rows are quantized and then cut, so that the weights are the same at every tensor-parallel size.
    wide_gate_ups = (factory.adopt(matrix, wide=True) for matrix in gate_ups)
    wide_downs = (factory.adopt(matrix, wide=True) for matrix in reader.read_whole_downs(down))
    if quantization.scheme == MXFP4:
        return factory.make_mxfp4_experts(
            [mxfp4.quantize(matrix, factory) for matrix in wide_gate_ups],
            [mxfp4.quantize(matrix, factory).columns(local_width) for matrix in wide_downs],
            epilogue,
        )
    scheme = SCHEMES[quantization.scheme]
    return factory.make_quantized_experts(
        [scheme(matrix, factory) for matrix in wide_gate_ups],
        [scheme(matrix, factory).columns(local_width).apply(lambda part: part.contiguous()) for matrix in wide_downs],
        epilogue,
    )


def _cut_between_groups(local_width: slice, width: int) -> slice:
    """Moves a rank's bounds down to whole groups. With a width of 2,880, four ranks get 22 or 23 groups each."""
    mxfp4.require_whole_groups(width)
    if local_width.stop - local_width.start < GROUP_SIZE:
        raise UserError(
            f"--tensor-parallel-size leaves a rank less than one MXFP4 group of {GROUP_SIZE} from the expert width of "
            f"{width}; use fewer ranks or --enable-expert-parallel"
        )
    return slice(local_width.start // GROUP_SIZE * GROUP_SIZE, local_width.stop // GROUP_SIZE * GROUP_SIZE)


class _Reader:
    """Reads one rank's part of a layer's experts. Its matrices are [out, in], with one for each expert."""

    def __init__(self, source: Source, factory: ExpertsFactory, *, experts: slice, local_width: slice) -> None:
        self._source = source
        self._factory = factory
        self._experts = experts
        self._local_width = local_width
        self._local_gate_up = slice(2 * local_width.start, 2 * local_width.stop)

    def read_gate_up_bias(self, bias_map: WeightMap) -> Tensor:
        interleaved = self._source.read(bias_map.name, bias_map.shape, (self._experts, self._local_gate_up))
        num_experts = interleaved.shape[0]
        return self._factory.concat([self._gates_first(row) for row in interleaved]).reshape([num_experts, -1])

    def read_gate_ups(self, matrix_map: WeightMap) -> Iterator[Tensor]:
        stored = self._source.read(matrix_map.name, matrix_map.shape, (self._experts, WHOLE, self._local_gate_up))
        return (self._gates_first(matrix.T) for matrix in stored)

    def read_whole_downs(self, matrix_map: WeightMap) -> Iterator[Tensor]:
        stored = self._source.read(matrix_map.name, matrix_map.shape, (self._experts,))
        return (matrix.T for matrix in stored)

    def read_mxfp4_gate_ups(self, matrix_map: WeightMap) -> list[Mxfp4]:
        outputs = np.arange(self._local_gate_up.start, self._local_gate_up.stop)
        gates_first = np.concatenate([outputs[0::2], outputs[1::2]])
        stored = self._map_mxfp4(matrix_map)
        return [self._place(matrix.codes[gates_first], matrix.exponents[gates_first]) for matrix in stored]

    def read_mxfp4_downs(self, matrix_map: WeightMap) -> list[Mxfp4]:
        parts = [matrix.columns(self._local_width) for matrix in self._map_mxfp4(matrix_map)]
        return [self._place(matrix.codes, matrix.exponents) for matrix in parts]

    def _gates_first(self, interleaved: Tensor) -> Tensor:
        return self._factory.concat([interleaved[0::2].contiguous(), interleaved[1::2].contiguous()])

    def _map_mxfp4(self, matrix_map: WeightMap) -> list[Mxfp4]:
        """Returns this rank's experts whole, as views of the file."""
        assert isinstance(self._source, Checkpoint)
        num_experts, num_inputs, num_outputs = matrix_map.shape
        shape = (num_experts, num_outputs, num_inputs // GROUP_SIZE)
        blocks = self._source.array(f"{matrix_map.name}_blocks", "U8", (*shape, GROUP_SIZE // 2))[self._experts]
        scales = self._source.array(f"{matrix_map.name}_scales", "U8", shape)[self._experts]
        if scales.max() == _NAN_EXPONENT:
            raise UserError(f"the checkpoint's {matrix_map.name}_scales has values that are not finite")
        return [
            Mxfp4(codes=codes.reshape(num_outputs, -1), exponents=exponents)
            for codes, exponents in zip(blocks, scales, strict=True)
        ]

    def _place(self, codes: NDArray[Any], exponents: NDArray[Any]) -> Mxfp4:
        return Mxfp4(codes=self._factory.place(codes), exponents=self._factory.place(exponents))
