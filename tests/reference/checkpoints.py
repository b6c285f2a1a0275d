"""Small checkpoints for tests: tiny ones made from a seed, and a slice of the real SmolLM2. They need only NumPy."""

import json
import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 256
EOS = 2
SLICE_LAYERS, SLICE_VOCAB = 3, 2048

_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "eos_token_id": EOS,
}
_LLAMA = {**_SHAPE, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_SHORT_CONTEXT = {"factor": 8.0, "original_max_position_embeddings": 64}
_FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SPARSE = {**_SHAPE, **_FOUR_HEADS, "num_hidden_layers": 3, "moe_intermediate_size": 48}

TINY = {
    "llama": {**_LLAMA, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    "llama-biased-tied": {
        **_LLAMA,
        "num_key_value_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "llama3-rope": {
        **_LLAMA,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT_CONTEXT},
    },
    "llama-yarn": {**_LLAMA, "rope_scaling": {"type": "yarn", **_SHORT_CONTEXT}},
    "qwen2": {
        **_SHAPE,
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_size": 448,
        "num_attention_heads": 7,
        "sliding_window": 32,
        "use_sliding_window": False,
    },
    "qwen3": {
        **_SHAPE,
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_attention_heads": 10,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "beta_fast": 16,
            "truncate": False,
            **_SHORT_CONTEXT,
        },
    },
    "ernie4_5": {
        **_SHAPE,
        "model_type": "ernie4_5",
        "architectures": ["Ernie4_5ForCausalLM"],
        "head_dim": 128,
        "use_bias": True,
    },
    # These four can be cut into 2 and 4 ranks, which then replicate their KV heads.
    "llama-biased": {**_LLAMA, **_FOUR_HEADS, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {
        **_SPARSE,
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "ernie4_5_moe": {
        **_SPARSE,
        "model_type": "ernie4_5_moe",
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "num_nextn_predict_layers": 1,
    },
    "glm4_moe": {
        **_SPARSE,
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_shared_experts": 1,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_nextn_predict_layers": 1,
    },
}

# Each checkpoint is given PROMPT_LEN tokens, and the logits after these positions are kept.
PROMPT_LEN = 150
POSITIONS = [0, 15, 16, 99, 147, 148, 149]


def reference_prompt(vocab_size):
    return np.random.RandomState(0).randint(0, vocab_size, PROMPT_LEN).tolist()


def write_tiny(folder: Path, name="llama", *, seed=0, shards=1, change=dict, **overrides) -> Path:
    """`change` may alter the tensors."""
    config = TINY[name] | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = change({key: _draw(key, shape, seed) for key, shape in _shapes(TINY[name]).items()})
    if shards == 1:
        save_bfloat16(folder / "model.safetensors", tensors)
    else:
        where = {key: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, key in enumerate(tensors)}
        for file in set(where.values()):
            save_bfloat16(folder / file, {key: tensors[key] for key in tensors if where[key] == file})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    write_tokenizer(folder, VOCAB)
    return folder


def write_tiny_paddle(folder: Path, name, *, stored_as="U16", change=dict, **overrides) -> Path:
    """The same ERNIE model in the layout of the -Paddle checkpoints. `change` may alter the tensors."""
    write_tiny(folder, name, **{"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, **overrides})
    usual, tensors = {key: _draw(key, shape, 0) for key, shape in _shapes(TINY[name]).items()}, {}
    for key, bits in usual.items():
        kind = key.split(".")[-2]
        if kind in ("q_proj", "gate_proj"):
            members = ("q_proj", "k_proj", "v_proj") if kind == "q_proj" else ("gate_proj", "up_proj")
            bits = np.concatenate([usual[key.replace(kind, member)] for member in members])
            key = key.replace(kind, "qkv_proj" if kind == "q_proj" else "up_gate_proj")
        if kind not in ("k_proj", "v_proj", "up_proj"):
            tensors[key.replace("model.", "ernie.")] = bits if kind in ("embed_tokens", "moe_statics") else bits.T
    save_bfloat16(folder / "model.safetensors", change(tensors), stored_as)
    return folder


def write_tokenizer(folder: Path, vocab_size):
    """Token n is the word `tn`."""
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(vocab_size)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}t1 {{ message.content }} {% endfor %}t3"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def smollm2_slice() -> Path:
    """The first layers and tokens of the real weights, whose outliers are what make 16-bit arithmetic hard."""
    folder = Path(__file__).resolve().parents[2] / ".tools" / "smollm2-slice"
    if (folder / "config.json").exists():
        return folder
    from pdserve.common.hub.download import find_model

    files = find_model(SMOLLM2, weights=True)
    config = files.read_json("config.json") | {"num_hidden_layers": SLICE_LAYERS, "vocab_size": SLICE_VOCAB}
    content = np.memmap(files.folder / "model.safetensors", np.uint8, "r")
    (header_size,) = struct.unpack("<Q", content[:8])
    header, tensors = json.loads(bytes(content[8 : 8 + header_size])), {}
    for key, shape in _shapes(config).items():
        start, end = (8 + header_size + offset for offset in header[key]["data_offsets"])
        tensors[key] = content[start:end].view(np.uint16).reshape(header[key]["shape"])[: shape[0]]
    folder.mkdir(parents=True, exist_ok=True)
    save_bfloat16(folder / "model.safetensors", tensors)
    write_tokenizer(folder, SLICE_VOCAB)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_bfloat16(path, tensors, stored_as="BF16"):
    """`tensors` hold the bits as uint16. NumPy has no bfloat16, so the safetensors library cannot write them."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for key, bits in tensors.items():
        header[key] = {"dtype": stored_as, "shape": bits.shape, "data_offsets": [offset, offset + bits.nbytes]}
        offset += bits.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + b"".join(bits.tobytes() for bits in tensors.values()))


def _draw(key, shape, seed):
    return _draw_once(key, shape, seed).copy()  # A test may alter it.


@cache
def _draw_once(key, shape, seed):
    # RandomState's stream is frozen, so the weights stay those that the reference was made with.
    values = np.random.RandomState(zlib.crc32(key.encode(), seed)).standard_normal(shape)
    if key.endswith(("norm.weight", "norm.0.weight")):
        values = 1 + 0.2 * values
    elif key.endswith("correction_bias"):  # Enough to change some choices, and not to make them all.
        values *= 0.05
    elif key.endswith(".bias") or "embed" in key:
        values *= 0.2
    else:  # Strong enough that the output depends on every block of the context.
        values *= 1.3 / np.sqrt(shape[1])
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _shapes(config):
    hidden, kind, layers = config["hidden_size"], config["model_type"], config["num_hidden_layers"]
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", kind.startswith("ernie")):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    attention = {f"self_attn.{name}_proj": (size, hidden) for name, size in (("q", q), ("k", kv), ("v", kv))}
    all_biased = config.get("use_bias") or config.get("mlp_bias")
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if kind.startswith("qwen3") or config.get("use_qk_norm"):
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}
    dense_layers = config.get("mlp_only_layers", [0]) if "moe" in kind else range(layers)
    is_dense = {f"model.layers.{layer}": layer in dense_layers for layer in range(layers)}
    if config.get("num_nextn_predict_layers"):
        is_dense |= {f"model.layers.{layers}": False} if kind == "glm4_moe" else {"model.mtp_block.0": True}
        shapes |= _predictor_shapes(config)
    for prefix, dense in is_dense.items():
        mlp = _mlp_shapes("mlp", hidden, config["intermediate_size"]) if dense else _mixture_shapes(config)
        linears = attention | {"self_attn.o_proj": (hidden, q)} | mlp
        biased = linears if all_biased else attention if kind in ("qwen2", "glm4_moe") else ()
        shapes |= {f"{prefix}.{name}.weight": shape for name, shape in linears.items()}
        shapes |= {f"{prefix}.{name}.bias": linears[name][:1] for name in biased}
        shapes |= {f"{prefix}.{name}.weight": (size,) for name, size in norms.items()}
        if not dense and kind == "ernie4_5_moe":
            shapes[f"{prefix}.mlp.moe_statics.e_score_correction_bias"] = (1, config["moe_num_experts"])
        if not dense and kind == "glm4_moe":
            shapes[f"{prefix}.mlp.gate.e_score_correction_bias"] = (config["n_routed_experts"],)
    return shapes


def _predictor_shapes(config):
    """What the layer for multi-token prediction has besides a decoder layer's tensors."""
    hidden = config["hidden_size"]
    norm, projection, table = (hidden,), (hidden, 2 * hidden), (config["vocab_size"], hidden)
    if config["model_type"] == "ernie4_5_moe":
        shapes = {"emb_norm": norm, "hidden_norm": norm, "linear_proj": projection}
        return {f"model.mtp_{name}.0.weight": shape for name, shape in shapes.items()}
    shapes = {"enorm": norm, "hnorm": norm, "eh_proj": projection, "shared_head.norm": norm}
    shapes |= {"embed_tokens": table, "shared_head.head": table}  # copies of the decoder's, in GLM-4.5
    return {f"model.layers.{config['num_hidden_layers']}.{name}.weight": shape for name, shape in shapes.items()}


def _mlp_shapes(name, hidden, width):
    return {
        f"{name}.gate_proj": (width, hidden),
        f"{name}.up_proj": (width, hidden),
        f"{name}.down_proj": (hidden, width),
    }


def _mixture_shapes(config):
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count = config.get("num_experts") or config.get("moe_num_experts") or config["n_routed_experts"]
    shapes = {"mlp.gate": (count, hidden)}
    for expert in range(count):
        shapes |= _mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    if shared := config.get("moe_num_shared_experts") or config.get("n_shared_experts"):
        shapes |= _mlp_shapes("mlp.shared_experts", hidden, shared * width)
    return shapes
