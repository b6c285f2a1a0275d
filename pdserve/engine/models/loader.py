"""Assembles a rank's part of the decoder from tensors named and shaped as Hugging Face checkpoints have them."""

from dataclasses import replace
from typing import Protocol

from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.checkpoint import Checkpoint, Source, Tensors, WeightsIdentity
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Decoder, Experts, Layer, Linear, Mlp, MoE, MTPLayer, Router, Tensor
from pdserve.engine.models.dummy import DummyWeights
from pdserve.engine.models.paddle_layout import in_usual_layout
from pdserve.engine.models.predictor_choice import find_predictor
from pdserve.engine.models.shard import Group
from pdserve.engine.quantization.choice import Quantization, choose_quantization
from pdserve.engine.quantization.kv_scales import read_kv_scales
from pdserve.engine.quantization.matrices import Matrices, Matrix, any_quantized, join_alike, require_alike
from pdserve.engine.quantization.matrix import Codes, Quantized


class Parts(Tensors, Codes, Protocol):
    """How a backend puts weights into the form that its operations take."""

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        """One layer whose output is those of the [out, in] `weights` side by side."""

    def make_router(self, weight: Tensor, bias: Tensor | None, mixture: MoEConfig, held: range) -> Router:
        """From FP32 [expert, hidden] and [expert]. It sends tokens to the `held` experts only, counted from 0."""

    def make_experts(self, gates: list[Tensor], ups: list[Tensor], downs: list[Tensor]) -> Experts:
        """From an [out, in] matrix of each kind for each expert."""

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear: ...

    def make_quantized_experts(self, gate_ups: list[Quantized], downs: list[Quantized]) -> Experts:
        """From two matrices for each expert. Those in a list have one form, but each its own order."""


def load_decoder(
    files: ModelFiles, config: ModelSpec, settings: EngineSettings, parts: Parts, group: Group[Tensor] | None = None
) -> tuple[Decoder, WeightsIdentity]:
    """Returns `config.shard` of the decoder and, on rank 0, what identifies the whole model's weights."""
    assert (group is None) == (config.shard.size == 1)
    quantization = choose_quantization(files, settings)
    if config.shard.rank == 0:
        quantization.announce()

    def open_source(where: ModelFiles) -> Source:
        if settings.load_format == "dummy":
            return DummyWeights(settings.seed, parts, sparse=config.mixture is not None)
        checkpoint = Checkpoint(where, parts, identify=config.shard.rank == 0)
        return in_usual_layout(checkpoint, files.read_json("config.json"), config, parts)

    source = open_source(files)
    of_predictor = find_predictor(files, source, open_source, config, settings) if config.predicts else source
    decoder = _Loader(source, quantization, config, parts).decoder(group)
    if config.predicts:
        predictor = _Loader(of_predictor, quantization, config, parts).predictor(decoder.final_norm)
        decoder = replace(decoder, predictor=predictor)
    identity = WeightsIdentity(quantization.identify(source.finish(config.unused_prefixes)))
    if config.predicts:
        # A folder of its own may also have copies of what the layer shares with the decoder.
        identity = replace(identity, predictor="own" if of_predictor is source else of_predictor.finish(("",)))
    return decoder, identity


class _Loader:
    """The first product of attention and of an MLP is cut by its outputs, and the second by its inputs."""

    def __init__(self, source: Source, quantization: Quantization, config: ModelSpec, parts: Parts) -> None:
        self._source = source
        self._config = config
        self._parts = parts
        self._matrices = Matrices(source, quantization, parts)
        self._shard = config.shard
        self._hidden = config.hidden_size
        self._head_order = config.rope.order(config.head_dim, interleaved=config.rope_interleaved)

    def decoder(self, group: Group[Tensor] | None) -> Decoder:
        config = self._config
        read = self._source.read
        shape = (config.vocab_size, self._hidden)
        embedding = read("model.embed_tokens.weight", shape)
        split_head = group is not None and config.vocab_size % self._shard.size == 0
        words = self._shard.part(config.vocab_size) if split_head else slice(None)
        if config.tied_head and "lm_head" not in self._matrices:
            head = embedding[words] if split_head else embedding
        else:  # No scheme quantizes it, since its errors would go straight into the logits.
            head = self._matrices.read_as_stored("lm_head", shape, words)
        layers = [self._layer(f"model.layers.{index}", index) for index in range(config.num_layers)]
        final_norm = read("model.norm.weight", (self._hidden,))
        return Decoder(embedding, layers, final_norm, self._linear({"lm_head": head}, []), group, split_head)

    def predictor(self, decoder_norm: Tensor) -> MTPLayer:
        """Every rank has the whole projection, as its halves for the token and for the hidden state."""
        names = self._config.predictor
        hidden = self._hidden
        number = self._config.num_layers
        assert names

        def norm(name: str) -> Tensor:
            return self._source.read(f"{name.format(number)}.weight", (hidden,))

        def half(first: int) -> Linear:
            name = names.projection.format(number)
            columns = slice(first, first + hidden)
            return self._linear({name: self._matrices.read_as_stored(name, (hidden, 2 * hidden), columns=columns)}, [])

        return MTPLayer(
            token_norm=norm(names.token_norm),
            from_token=half(0),
            hidden_norm=norm(names.hidden_norm),
            from_hidden=half(hidden),
            layer=self._layer(names.layer.format(number), names.like_layer),
            final_norm=norm(names.final_norm) if names.final_norm else decoder_norm,
        )

    def _layer(self, prefix: str, index: int | None) -> Layer:
        """Without an `index` among the decoder's layers, it has experts."""
        config = self._config
        attention = f"{prefix}.self_attn"
        mixture = config.mixture
        q_norm, k_norm = (
            self._pair_up(self._source.read(f"{attention}.{name}.weight", (config.head_dim,)))
            if config.qk_norm
            else None
            for name in ("q_norm", "k_norm")
        )
        return Layer(
            attention_norm=self._source.read(f"{prefix}.input_layernorm.weight", (self._hidden,)),
            qkv=self._qkv(attention),
            q_norm=q_norm,
            k_norm=k_norm,
            out=self._by_inputs(f"{attention}.o_proj", config.total_heads * config.head_dim, config.out_bias),
            mlp_norm=self._source.read(f"{prefix}.post_attention_layernorm.weight", (self._hidden,)),
            mlp=self._sparse(f"{prefix}.mlp", mixture)
            if mixture and (index is None or index in mixture.layers)
            else self._mlp(f"{prefix}.mlp", config.intermediate_size),
            kv_scales=read_kv_scales(self._source, attention),
        )

    def _qkv(self, prefix: str) -> Linear:
        config = self._config
        heads = {"q_proj": config.total_heads, "k_proj": config.total_kv_heads, "v_proj": config.total_kv_heads}

        def ordered(kind: str, tensor: Matrix) -> Matrix:
            return tensor if kind == "v_proj" else self._pair_up(tensor)

        weights = dict[str, Matrix]()
        biases = list[Tensor]()
        for kind, count in heads.items():
            name = f"{prefix}.{kind}"
            outputs = count * config.head_dim
            rows = self._shard.part(count, config.head_dim)
            weights[name] = ordered(kind, self._matrices.read(name, (outputs, self._hidden), rows))
            if config.qkv_bias:
                biases.append(ordered(kind, self._source.read(f"{name}.bias", (outputs,), (rows,))))
        return self._linear(weights, biases)

    def _linear(self, weights: dict[str, Matrix], biases: list[Tensor]) -> Linear:
        if not any_quantized(weights):
            return self._parts.make_linear(list(weights.values()), biases)
        joined = join_alike(weights, self._parts)
        return self._parts.make_quantized_linear(joined, self._parts.concat(biases) if biases else None)

    def _pair_up(self, tensor: Matrix) -> Matrix:
        """Reorders each head's rows for the one RoPE that backends have. No product of q and k changes."""
        order = self._head_order
        dim = self._config.head_dim
        if order == sorted(order):
            return tensor
        return tensor[[head + row for head in range(0, tensor.shape[0], dim) for row in order]]

    def _mlp(self, prefix: str, width: int) -> Mlp:
        rows = self._shard.part(width)
        biased = self._config.mlp_bias
        names = (f"{prefix}.gate_proj", f"{prefix}.up_proj")
        weights = {name: self._matrices.read(name, (width, self._hidden), rows) for name in names}
        biases = [self._source.read(f"{name}.bias", (width,), (rows,)) for name in names if biased]
        return Mlp(self._linear(weights, biases), self._by_inputs(f"{prefix}.down_proj", width, biased))

    def _by_inputs(self, name: str, inputs: int, biased: bool) -> Linear:
        weight = self._matrices.read(name, (self._hidden, inputs), columns=self._shard.part(inputs))
        biases = [self._source.read(f"{name}.bias", (self._hidden,))] if biased else []
        return self._linear({name: weight}, biases if self._shard.rank == 0 else [])  # The ranks' results add up.

    def _sparse(self, prefix: str, mixture: MoEConfig) -> MoE:
        source = self._source
        hidden = self._hidden
        width = mixture.width
        held = range(mixture.num_experts)
        cut = self._shard.part(width)
        if self._shard.expert_parallel:
            held = held[self._shard.part(mixture.num_experts)]
            cut = slice(None)

        def read(name: str, shape: tuple[int, int], rows: slice, columns: slice) -> dict[str, Matrix]:
            names = [f"{prefix}.experts.{expert}.{name}" for expert in range(mixture.num_experts)]
            self._matrices.skip(names[: held.start] + names[held.stop :])
            return {names[expert]: self._matrices.read(names[expert], shape, rows, columns) for expert in held}

        gates, ups = (read(name, (width, hidden), cut, slice(None)) for name in ("gate_proj", "up_proj"))
        experts = self._experts(gates, ups, read("down_proj", (hidden, width), slice(None), cut))
        weight = self._matrices.read_wide(f"{prefix}.gate", (mixture.num_experts, hidden))
        bias = None
        if mixture.bias:
            name, shape = mixture.bias
            bias = source.read(f"{prefix}.{name}", shape, wide=True).reshape([-1])
        shared = self._mlp(f"{prefix}.shared_experts", mixture.num_shared * width) if mixture.num_shared else None
        return MoE(self._parts.make_router(weight, bias, mixture, held), experts, shared)

    def _experts(self, gates: dict[str, Matrix], ups: dict[str, Matrix], downs: dict[str, Matrix]) -> Experts:
        if not any_quantized(gates | ups | downs):
            return self._parts.make_experts(*(list(kind.values()) for kind in (gates, ups, downs)))
        require_alike(gates | ups | downs, lambda matrix: "quantized")
        for kind in (gates, downs):
            require_alike(kind)
        gate_ups = [join_alike(dict(pair), self._parts) for pair in zip(gates.items(), ups.items(), strict=True)]
        return self._parts.make_quantized_experts(gate_ups, list(downs.values()))
