"""A model as data: its layers, its head and its proposer. Nothing here imports a tensor library."""

from dataclasses import dataclass, field, replace

from pdserve.common.errors import UserError
from pdserve.engine.cache.groups import CacheGroup, LayerCache
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.layer import LayerSpec
from pdserve.engine.layers.modality_moe import ModalityMoESpec
from pdserve.engine.layers.moe import MoESpec
from pdserve.engine.layers.weights import WHOLE, LinearTarget, TensorTarget, WeightMap, whole_tensor
from pdserve.engine.models.encoder import EncoderSpec
from pdserve.engine.models.proposer import FINAL_NORM, ProposerSpec
from pdserve.engine.models.shard import Shard

EMBEDDING = TensorTarget("embedding")
# No scheme quantizes the head, since its errors would go straight into the logits.
LM_HEAD = LinearTarget("lm_head", quantizable=False)

_MAX_RANKS = 64  # The limit of --tensor-parallel-size.


@dataclass(frozen=True)
class HeadSpec:
    """The two ends of a model: the embedding, and the final norm with the projection to the vocabulary."""

    hidden_size: int
    vocab_size: int
    tied: bool  # The embedding serves as the projection, unless the checkpoint has one as well.
    embedding_scale: float = 1.0  # It multiplies the embeddings of the inputs, but not a tied projection.

    @property
    def num_weights(self) -> int:
        return (1 if self.tied else 2) * self.vocab_size * self.hidden_size

    def is_split(self, shard: Shard) -> bool:
        """Says whether each rank computes the logits of only a part of the vocabulary."""
        return shard.size > 1 and self.vocab_size % shard.size == 0

    def weights(self, shard: Shard) -> list[WeightMap]:
        shape = (self.vocab_size, self.hidden_size)
        rows = shard.part(self.vocab_size) if self.is_split(shard) else WHOLE
        return [
            whole_tensor("model.embed_tokens.weight", shape, EMBEDDING),
            WeightMap("lm_head.weight", shape, LM_HEAD, rows=rows, columns=WHOLE),
            whole_tensor("model.norm.weight", (self.hidden_size,), FINAL_NORM),
        ]


@dataclass(frozen=True)
class ModelSpec:
    """The fields describe the whole model, and `shard` says which part of it this rank runs."""

    layers: tuple[LayerSpec, ...]
    head: HeadSpec
    norm_eps: float
    max_positions: int
    dtype: str  # The 16-bit type that suits the checkpoint.
    identity: str  # A hash of everything that decides the text, given the weights.
    unused_prefixes: tuple[str, ...]  # Tensors whose names begin so may be in the checkpoint without being read.
    available_proposer: ProposerSpec | None  # The model's MTP layer, whether or not it runs.
    zero_centered_norms: bool = False  # Whether the checkpoint stores the weight of each `NormTarget` less 1.
    overflows_float16: bool = False
    proposer: ProposerSpec | None = None  # The MTP layer, if it runs.
    shard: Shard = field(default=Shard())
    encoder: EncoderSpec | None = None

    @property
    def hidden_size(self) -> int:
        return self.head.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.head.vocab_size

    @property
    def running_layers(self) -> tuple[LayerSpec, ...]:
        """The decoder's layers, followed by the proposer's. Elsewhere, a layer's index is its place among these."""
        return (*self.layers, self.proposer.layer) if self.proposer else self.layers

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MoESpec) for layer in self.layers)

    @property
    def vision_token_ids(self) -> frozenset[int]:
        """The tokens that take the vision experts, if the model has such experts."""
        mixtures = (layer.mlp for layer in self.layers if isinstance(layer.mlp, ModalityMoESpec))
        return next((frozenset(mixture.vision.token_ids) for mixture in mixtures), frozenset())

    @property
    def has_mrope(self) -> bool:
        return any(isinstance(layer.mixer, GroupedAttention) and layer.mixer.rope_axes for layer in self.layers)

    @property
    def num_weights(self) -> int:
        """The number of values in the decoder's matrices, which are nearly all of its weights."""
        return self.head.num_weights + sum(layer.mixer.num_weights + layer.mlp.num_weights for layer in self.layers)

    @property
    def multiplies_per_token(self) -> int:
        return sum(layer.mixer.num_weights + layer.mlp.num_active_weights for layer in self.layers)

    @property
    def attention_share(self) -> float:
        """The arithmetic of attending to one earlier token, as a share of one token's matrix multiplications."""
        per_pair = sum(layer.mixer.multiplies_per_pair for layer in self.layers)
        return per_pair / self.multiplies_per_token

    def digest(self) -> str:
        return self.identity

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Returns this rank's running layers, grouped by what they cache."""
        layers_by_cache: dict[LayerCache, list[int]] = {}
        for index, layer in enumerate(self.running_layers):
            if cache := layer.mixer.cache(self.shard):
                layers_by_cache.setdefault(cache, []).append(index)
        return tuple(CacheGroup(tuple(layers), cache) for cache, layers in layers_by_cache.items())

    def sharded(self, shard: Shard) -> "ModelSpec":
        if shard.expert_parallel and not self.has_experts:
            raise UserError("--enable-expert-parallel needs a mixture of experts, and this model is dense")
        if obstacle := self._find_undivided(shard):
            sizes = [size for size in range(1, _MAX_RANKS + 1) if not self._find_undivided(replace(shard, size=size))]
            raise UserError(
                f"--tensor-parallel-size {shard.size} does not divide this model's {obstacle}; "
                f"these sizes work: {', '.join(map(str, sizes))}"
            )
        return replace(self, shard=shard)

    def _find_undivided(self, shard: Shard) -> str | None:
        """Names a part of the model that cannot be cut into `shard.size` equal pieces, if there is one."""
        layers = (*self.layers, self.available_proposer.layer) if self.available_proposer else self.layers
        for layer in layers:
            sizes = layer.mixer.divided_sizes(shard) | layer.mlp.divided_sizes(shard)
            for description, size in sizes.items():
                if size % shard.size:
                    return description
        return None
