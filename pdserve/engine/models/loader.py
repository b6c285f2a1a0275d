"""Loads one rank's part of a model, by following the `WeightMap`s of its spec."""

from collections.abc import Sequence
from typing import Any, Protocol

from pdserve.common.hub.download import ModelFiles
from pdserve.common.identity import identify
from pdserve.common.settings import EngineSettings
from pdserve.engine.layers.layer import Layer, LayerSpec
from pdserve.engine.layers.moe import InterleavedExpertsTarget
from pdserve.engine.layers.ops import Collectives, Experts, Linear, Router, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.layers.weights import (
    WHOLE,
    DequantizedTarget,
    ExpertsTarget,
    KVScalesTarget,
    LinearTarget,
    NormTarget,
    RouterTarget,
    Target,
    TensorTarget,
    WeightMap,
    Weights,
)
from pdserve.engine.models.checkpoint import Checkpoint, Source, WeightsIdentity
from pdserve.engine.models.decoder import Decoder
from pdserve.engine.models.dummy import DummyWeights
from pdserve.engine.models.ernie_vl_layout import rearrange_ernie_vl
from pdserve.engine.models.interleaved_experts import ExpertsFactory, load_interleaved_experts
from pdserve.engine.models.paddle_layout import in_hugging_face_layout
from pdserve.engine.models.pixel_scaling import read_pixel_scaling
from pdserve.engine.models.proposer import FINAL_NORM, MTPLayer
from pdserve.engine.models.proposer_choice import find_mtp_source
from pdserve.engine.models.spec import EMBEDDING, LM_HEAD, HeadSpec, ModelSpec
from pdserve.engine.models.vision import Encoder
from pdserve.engine.quantization.choice import Quantization, choose_quantization
from pdserve.engine.quantization.kv_scales import read_kv_scales
from pdserve.engine.quantization.matrices import Matrices, Matrix, any_quantized, join_alike, require_alike
from pdserve.engine.quantization.matrix import Quantized


class WeightFactory(ExpertsFactory, Protocol):
    """How a backend puts weights into the forms that its operations take."""

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        """Returns one layer whose output is that of the [out, in] matrices `weights`, side by side."""

    def make_norm(self, weight: Tensor) -> Tensor:
        """Takes a norm's weight in FP32, whose values near 1 would lose much of their detail in BF16."""

    def make_router(self, weight: Tensor, bias: Tensor | None, config: MoEConfig, local_experts: range) -> Router:
        """Takes [expert, hidden] and [expert] in FP32. The router picks `local_experts` only, numbered from 0."""

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear: ...


def load_decoder(
    files: ModelFiles,
    spec: ModelSpec,
    settings: EngineSettings,
    factory: WeightFactory,
    collectives: Collectives | None = None,
) -> tuple[Decoder, WeightsIdentity]:
    """Returns the part `spec.shard` of the decoder and, on rank 0, what identifies the whole model's weights."""
    shard = spec.shard
    assert (collectives is None) == (shard.size == 1)
    quantization = choose_quantization(files, settings)
    if shard.rank == 0:
        quantization.announce()

    def open_source(folder: ModelFiles) -> Source:
        if settings.load_format == "dummy":
            return DummyWeights(settings.seed, factory, has_experts=spec.has_experts)
        checkpoint = Checkpoint(folder, factory, identify=shard.rank == 0)
        rearrange_ernie_vl(checkpoint, spec)
        return in_hugging_face_layout(checkpoint, files.read_json("config.json"), spec, factory)

    source = open_source(files)
    # This comes first, so that a missing MTP layer is reported before the long load.
    mtp_source = find_mtp_source(files, source, open_source, spec.proposer, settings) if spec.proposer else source

    loader = _Loader(source, quantization, factory, spec)
    encoder = None
    if spec.encoder:
        scaling = read_pixel_scaling(files, spec.encoder)
        encoder = Encoder(spec.encoder, weights=loader.load(spec.encoder.weights()), scaling=scaling)
    head_weights = loader.load_head(spec.head)
    layers = [loader.load_layer(index, layer) for index, layer in enumerate(spec.layers)]

    proposer = None
    mtp_identity = ""
    if spec.proposer:
        mtp_loader = _Loader(mtp_source, quantization, factory, spec)
        shared_weights = {FINAL_NORM.name: head_weights[FINAL_NORM.name]}
        proposer = MTPLayer(
            weights=shared_weights | mtp_loader.load(spec.proposer.weights()),
            layer=mtp_loader.load_layer(len(layers), spec.proposer.layer),
        )
        # A folder for the MTP layer may also hold copies of what the layer shares with the decoder.
        mtp_identity = "own" if mtp_source is source else mtp_source.finish(unused_prefixes=("",))

    decoder = Decoder(
        embedding=head_weights[EMBEDDING.name],
        embedding_scale=spec.head.embedding_scale,
        layers=layers,
        final_norm=head_weights[FINAL_NORM.name],
        head=head_weights[LM_HEAD.name],
        collectives=collectives,
        split_head=spec.head.is_split(shard),
        proposer=proposer,
        encoder=encoder,
    )
    decoder_identity = quantization.identify(source.finish(spec.unused_prefixes))
    if encoder:
        # The scaling is not in config.json, but it changes the embeddings as other weights would.
        decoder_identity += "-" + identify("pixel scaling", encoder.scaling)
    return decoder, WeightsIdentity(decoder=decoder_identity, predictor=mtp_identity)


class _Loader:
    def __init__(self, source: Source, quantization: Quantization, factory: WeightFactory, spec: ModelSpec) -> None:
        self._source = source
        self._quantization = quantization
        self._factory = factory
        self._shard = spec.shard
        self._zero_centered_norms = spec.zero_centered_norms
        self._matrices = Matrices(source, quantization, factory)

    def load_head(self, head: HeadSpec) -> Weights:
        maps = head.weights(self._shard)
        (projection,) = (weight_map for weight_map in maps if weight_map.target == LM_HEAD)
        if not head.tied or _module_of(projection) in self._matrices:
            return self.load(maps)
        maps.remove(projection)
        weights = self.load(maps)
        embedding = weights[EMBEDDING.name]
        matrix = embedding if projection.rows == WHOLE else embedding[projection.rows]
        return weights | {LM_HEAD.name: self._factory.make_linear([matrix], [])}

    def load_layer(self, index: int, layer: LayerSpec) -> Layer:
        return Layer(index=index, spec=layer, weights=self.load(layer.weights(self._shard)))

    def load(self, maps: Sequence[WeightMap]) -> Weights:
        maps_by_target: dict[Target, list[WeightMap]] = {}
        for weight_map in maps:
            maps_by_target.setdefault(weight_map.target, []).append(weight_map)
        self._join_linears(maps_by_target)
        return {target.name: self._load_target(target, target_maps) for target, target_maps in maps_by_target.items()}

    def _join_linears(self, maps_by_target: dict[Target, list[WeightMap]]) -> None:
        """Moves the maps of each layer that `joins` another to that one, if the two can be one matrix."""
        linears = {target.name: target for target in maps_by_target if isinstance(target, LinearTarget)}
        for target in linears.values():
            if target.joins is None:
                continue
            other = linears[target.joins]
            are_quantized = [
                self._matrices.is_quantized(_module_of(weight_map), quantizable=linear.quantizable)
                for linear in (target, other)
                for weight_map in maps_by_target[linear]
            ]
            if not any(are_quantized) or (target.quantizable and all(are_quantized)):
                maps_by_target[other] += maps_by_target.pop(target)

    def _load_target(self, target: Target, maps: list[WeightMap]) -> Any:
        if isinstance(target, InterleavedExpertsTarget):
            return load_interleaved_experts(
                target, maps, source=self._source, quantization=self._quantization, factory=self._factory
            )
        self._skip([weight_map for weight_map in maps if not weight_map.is_local])
        maps = [weight_map for weight_map in maps if weight_map.is_local]
        match target:
            case LinearTarget():
                return self._load_linear(maps, quantizable=target.quantizable)
            case RouterTarget():
                return self._load_router(target, *maps)
            case ExpertsTarget():
                return self._load_experts(maps)
            case KVScalesTarget():
                return read_kv_scales(self._source, maps[0].name)
            case NormTarget():
                return self._load_norm(*maps)
        assert isinstance(target, TensorTarget)
        read = self._read_dequantized if isinstance(target, DequantizedTarget) else self._read_tensor
        parts = [read(weight_map, wide=target.wide) for weight_map in maps]
        return parts[0] if len(parts) == 1 else self._factory.concat(parts)

    def _load_norm(self, weight_map: WeightMap) -> Tensor:
        if not self._zero_centered_norms:
            return self._read_tensor(weight_map)
        # Dummy weights are drawn around 1 already.
        offset = 0.0 if isinstance(self._source, DummyWeights) else 1.0
        return self._factory.make_norm(self._read_tensor(weight_map, wide=True) + offset)

    def _load_linear(self, maps: list[WeightMap], *, quantizable: bool) -> Linear:
        matrices = self._read_matrices([each for each in maps if _is_matrix(each)], quantizable=quantizable)
        biases = [self._read_tensor(each) for each in maps if not _is_matrix(each)]
        if not any_quantized(matrices):
            return self._factory.make_linear(list(matrices.values()), biases)
        joined = join_alike(matrices, self._factory)
        return self._factory.make_quantized_linear(joined, self._factory.concat(biases) if biases else None)

    def _load_router(self, target: RouterTarget, matrix_map: WeightMap, bias_map: WeightMap | None = None) -> Router:
        matrix = self._read_dequantized(matrix_map, wide=True)
        bias = None
        if bias_map:
            bias = self._source.read(bias_map.name, bias_map.shape, wide=True).reshape([-1])
        return self._factory.make_router(matrix, bias, target.config, target.local_experts)

    def _load_experts(self, maps: list[WeightMap]) -> Experts:
        gates = self._read_matrices(maps[0::3], quantizable=True)
        ups = self._read_matrices(maps[1::3], quantizable=True)
        downs = self._read_matrices(maps[2::3], quantizable=True)
        if not any_quantized(gates | ups | downs):
            return self._factory.make_experts(list(gates.values()), list(ups.values()), list(downs.values()))
        require_alike(gates | ups | downs, lambda matrix: "quantized")
        require_alike(gates)
        require_alike(downs)
        pairs = zip(gates.items(), ups.items(), strict=True)
        gate_ups = [join_alike(dict(pair), self._factory) for pair in pairs]
        return self._factory.make_quantized_experts(gate_ups, list(downs.values()))

    def _read_matrices(self, maps: list[WeightMap], *, quantizable: bool) -> dict[str, Matrix]:
        """Returns the matrices by the names of their modules, and by their rows too where a module comes again."""
        read = self._matrices.read if quantizable else self._matrices.read_as_stored
        matrices = {}
        for weight_map in maps:
            module = _module_of(weight_map)
            num_outputs, num_inputs = weight_map.shape
            matrix = read(module, (num_outputs, num_inputs), weight_map.rows, weight_map.columns)
            name = f"{module} from row {weight_map.rows.start}" if module in matrices else module
            matrices[name] = _permute_rows(matrix, weight_map.permutation)
        return matrices

    def _read_dequantized(self, weight_map: WeightMap, *, wide: bool) -> Tensor:
        num_outputs, num_inputs = weight_map.shape
        matrix = self._matrices.read_wide(_module_of(weight_map), (num_outputs, num_inputs), weight_map.rows)
        matrix = _permute_rows(matrix[:, weight_map.columns], weight_map.permutation)
        return self._factory.adopt(matrix, wide=wide)

    def _read_tensor(self, weight_map: WeightMap, *, wide: bool = False) -> Tensor:
        part = [weight_map.rows, weight_map.columns]
        while part and part[-1] == WHOLE:
            part.pop()
        tensor = self._source.read(weight_map.name, weight_map.shape, tuple(part), wide=wide)
        return _permute_rows(tensor, weight_map.permutation)

    def _skip(self, maps: list[WeightMap]) -> None:
        # A quantized matrix is stored as several tensors, which `Matrices` knows.
        self._matrices.skip([_module_of(weight_map) for weight_map in maps if _is_matrix(weight_map)])
        self._source.skip(weight_map.name for weight_map in maps if not _is_matrix(weight_map))


def _is_matrix(weight_map: WeightMap) -> bool:
    return len(weight_map.shape) == 2


def _module_of(weight_map: WeightMap) -> str:
    return weight_map.name.removesuffix(".weight")


def _permute_rows(tensor: Matrix, permutation: tuple[int, ...] | None) -> Matrix:
    if permutation is None:
        return tensor
    run_starts = range(0, tensor.shape[0], len(permutation))
    return tensor[[start + row for start in run_starts for row in permutation]]
