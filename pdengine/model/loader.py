"""Assembles a rank's part of the decoder from tensors named and shaped as Hugging Face checkpoints have them."""

from dataclasses import replace
from typing import Protocol

from pdcluster.hub import ModelFiles
from pdcluster.settings import EngineSettings
from pdengine.model.checkpoint import Checkpoint, Part, Source, Tensors
from pdengine.model.config import ModelConfig
from pdengine.model.decoder import Decoder, Experts, Layer, Linear, Mlp, Predictor, Router, Sparse, Tensor
from pdengine.model.dummy import DummyWeights
from pdengine.model.mixture import Mixture
from pdengine.model.paddle_layout import in_usual_layout
from pdengine.model.predictor_choice import find_predictor
from pdengine.model.shard import Group


class Parts(Tensors, Protocol):
    """How a backend puts weights into the form that its operations take."""

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        """One layer whose output is those of the [out, in] `weights` side by side."""

    def make_router(self, weight: Tensor, bias: Tensor | None, mixture: Mixture, held: range) -> Router:
        """From FP32 [expert, hidden] and [expert]. It sends tokens to the `held` experts only, counted from 0."""

    def make_experts(self, gates: list[Tensor], ups: list[Tensor], downs: list[Tensor]) -> Experts:
        """From an [out, in] matrix of each kind for each expert."""


def load_decoder(
    files: ModelFiles, config: ModelConfig, settings: EngineSettings, parts: Parts, group: Group[Tensor] | None = None
) -> tuple[Decoder, str]:
    """Returns `config.shard` of the decoder and, on rank 0, what identifies the whole model's weights."""
    assert (group is None) == (config.shard.size == 1)

    def open_source(where: ModelFiles) -> Source:
        if settings.load_format == "dummy":
            return DummyWeights(settings.seed, parts, sparse=config.mixture is not None)
        checkpoint = Checkpoint(where, parts, identify=config.shard.rank == 0)
        return in_usual_layout(checkpoint, files.read_json("config.json"), config, parts)

    source = open_source(files)
    of_predictor = find_predictor(files, source, open_source, config, settings) if config.predicts else source
    decoder = _Loader(source, config, parts).decoder(group)
    if config.predicts:
        decoder = replace(decoder, predictor=_Loader(of_predictor, config, parts).predictor(decoder.final_norm))
    # A folder of its own may also have copies of what the layer shares with the decoder.
    return decoder, source.finish(config.unused_prefixes) + (
        "" if of_predictor is source else of_predictor.finish(("",))
    )


class _Loader:
    """The first product of attention and of an MLP is cut by its outputs, and the second by its inputs."""

    def __init__(self, source: Source, config: ModelConfig, parts: Parts) -> None:
        self._source, self._config, self._parts = source, config, parts
        self._shard, self._hidden = config.shard, config.hidden_size
        self._head_order = config.rope.order(config.head_dim, interleaved=config.rope_interleaved)

    def decoder(self, group: Group[Tensor] | None) -> Decoder:
        config, read = self._config, self._source.read
        shape = (config.vocab_size, self._hidden)
        embedding = read("model.embed_tokens.weight", shape)
        split_head = group is not None and config.vocab_size % self._shard.size == 0
        words = self._shard.part(config.vocab_size) if split_head else slice(None)
        if config.tied_head and "lm_head.weight" not in self._source:
            head = embedding[words] if split_head else embedding
        else:
            head = read("lm_head.weight", shape, (words,))
        layers = [self._layer(f"model.layers.{index}", index) for index in range(config.num_layers)]
        final_norm = read("model.norm.weight", (self._hidden,))
        return Decoder(embedding, layers, final_norm, self._parts.make_linear([head], []), group, split_head)

    def predictor(self, decoder_norm: Tensor) -> Predictor:
        """Every rank has the whole projection, as its halves for the token and for the hidden state."""
        names, hidden, number = self._config.predictor, self._hidden, self._config.num_layers
        assert names

        def norm(name: str) -> Tensor:
            return self._source.read(f"{name.format(number)}.weight", (hidden,))

        def half(first: int) -> Linear:
            name, columns = names.projection.format(number), slice(first, first + hidden)
            weight = self._source.read(f"{name}.weight", (hidden, 2 * hidden), (slice(None), columns))
            return self._parts.make_linear([weight], [])

        return Predictor(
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
        attention, mixture = f"{prefix}.self_attn", config.mixture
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
        )

    def _qkv(self, prefix: str) -> Linear:
        config = self._config
        heads = {"q_proj": config.total_heads, "k_proj": config.total_kv_heads, "v_proj": config.total_kv_heads}

        def read(name: str, kind: str, *inputs: int) -> Tensor:
            shape, part = (heads[name] * config.head_dim, *inputs), self._shard.part(heads[name], config.head_dim)
            tensor = self._source.read(f"{prefix}.{name}.{kind}", shape, (part,))
            return tensor if name == "v_proj" else self._pair_up(tensor)

        weights = [read(name, "weight", self._hidden) for name in heads]
        return self._parts.make_linear(weights, [read(name, "bias") for name in heads if config.qkv_bias])

    def _pair_up(self, tensor: Tensor) -> Tensor:
        """Reorders each head's rows for the one RoPE that backends have. No product of q and k changes."""
        order, dim = self._head_order, self._config.head_dim
        if order == sorted(order):
            return tensor
        return tensor[[head + row for head in range(0, tensor.shape[0], dim) for row in order]]

    def _mlp(self, prefix: str, width: int) -> Mlp:
        read, part, biased = self._source.read, (self._shard.part(width),), self._config.mlp_bias
        names = (f"{prefix}.gate_proj", f"{prefix}.up_proj")
        weights = [read(f"{name}.weight", (width, self._hidden), part) for name in names]
        biases = [read(f"{name}.bias", (width,), part) for name in names if biased]
        return Mlp(self._parts.make_linear(weights, biases), self._by_inputs(f"{prefix}.down_proj", width, biased))

    def _by_inputs(self, name: str, inputs: int, biased: bool) -> Linear:
        weight = self._source.read(f"{name}.weight", (self._hidden, inputs), (slice(None), self._shard.part(inputs)))
        biases = [self._source.read(f"{name}.bias", (self._hidden,))] if biased else []
        return self._parts.make_linear([weight], biases if self._shard.rank == 0 else [])  # The ranks' results add up.

    def _sparse(self, prefix: str, mixture: Mixture) -> Sparse:
        source, hidden, width = self._source, self._hidden, mixture.width
        held, cut = range(mixture.num_experts), self._shard.part(width)
        if self._shard.expert_parallel:
            held, cut = held[self._shard.part(mixture.num_experts)], slice(None)

        def read(name: str, shape: tuple[int, int], part: Part) -> list[Tensor]:
            names = [f"{prefix}.experts.{expert}.{name}.weight" for expert in range(mixture.num_experts)]
            source.skip(names[: held.start] + names[held.stop :])
            return [source.read(names[expert], shape, part) for expert in held]

        gates, ups = (read(name, (width, hidden), (cut,)) for name in ("gate_proj", "up_proj"))
        experts = self._parts.make_experts(gates, ups, read("down_proj", (hidden, width), (slice(None), cut)))
        weight, bias = source.read(f"{prefix}.gate.weight", (mixture.num_experts, hidden), wide=True), None
        if mixture.bias:
            name, shape = mixture.bias
            bias = source.read(f"{prefix}.{name}", shape, wide=True).reshape([-1])
        shared = self._mlp(f"{prefix}.shared_experts", mixture.num_shared * width) if mixture.num_shared else None
        return Sparse(self._parts.make_router(weight, bias, mixture, held), experts, shared)
