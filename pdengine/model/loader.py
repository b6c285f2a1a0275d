"""Assembles the decoder from tensors named as Hugging Face checkpoints name them."""

from pdcluster.hub import ModelFiles
from pdcluster.settings import EngineSettings
from pdengine.model.checkpoint import Checkpoint, DummyWeights, Source, Tensors
from pdengine.model.config import ModelConfig
from pdengine.model.decoder import Decoder, Layer, Linear, Tensor


def load_decoder(
    files: ModelFiles, config: ModelConfig, settings: EngineSettings, tensors: Tensors
) -> tuple[Decoder, str]:
    """Returns the decoder, and what identifies its weights."""
    dummy = settings.load_format == "dummy"
    source: Source = DummyWeights(settings.seed, tensors) if dummy else Checkpoint(files, tensors)
    hidden, mlp, dim = config.hidden_size, config.intermediate_size, config.head_dim
    q, kv = config.num_heads * dim, config.num_kv_heads * dim

    def read(name: str, *shape: int) -> Tensor:
        tensor = source.read(name, shape)
        if config.rope_interleaved and (".q_proj." in name or ".k_proj." in name):
            # Putting each head's even rows before its odd ones turns interleaved RoPE into the usual kind,
            # and leaves every product of q and k as it was.
            order = [*range(0, dim, 2), *range(1, dim, 2)]
            tensor = tensor[[head + row for head in range(0, shape[0], dim) for row in order]]
        return tensor

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        weights = [read(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [read(f"{prefix}.{name}.bias", size) for name, size in outputs.items() if bias]
        return tensors.make_linear(weights, biases)

    def layer(prefix: str) -> Layer:
        attention = f"{prefix}.self_attn"
        return Layer(
            attention_norm=read(f"{prefix}.input_layernorm.weight", hidden),
            qkv=linear(attention, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, config.qkv_bias),
            q_norm=read(f"{attention}.q_norm.weight", dim) if config.qk_norm else None,
            k_norm=read(f"{attention}.k_norm.weight", dim) if config.qk_norm else None,
            out=linear(attention, {"o_proj": hidden}, q, config.out_bias),
            mlp_norm=read(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=linear(f"{prefix}.mlp", {"gate_proj": mlp, "up_proj": mlp}, hidden, config.mlp_bias),
            down=linear(f"{prefix}.mlp", {"down_proj": hidden}, mlp, config.mlp_bias),
        )

    embedding = read("model.embed_tokens.weight", config.vocab_size, hidden)
    tied = config.tied_head and "lm_head.weight" not in source
    head = embedding if tied else read("lm_head.weight", config.vocab_size, hidden)
    layers = [layer(f"model.layers.{index}") for index in range(config.num_layers)]
    decoder = Decoder(embedding, layers, read("model.norm.weight", hidden), tensors.make_linear([head], []))
    return decoder, source.finish()
