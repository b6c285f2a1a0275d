"""Small checkpoints for tests: tiny ones made from a seed, and a slice of the real SmolLM2. They need only NumPy."""

import json
import struct
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.reference.families import FILE_BY_CHECKPOINT
from tests.reference.tensors import EOS, VOCAB, draw_tensors, mlp_shapes, save_bfloat16

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLICE_LAYERS = 3
SLICE_VOCAB = 2048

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


def tiny_config(name):
    """Takes a name from `TINY`, or from a file in `families/`."""
    return TINY[name] if name in TINY else FILE_BY_CHECKPOINT[name].CONFIGS[name]


def with_every_expert(name):
    """Returns overrides under which a token takes all experts, for tests that judge long answers in BF16.

    A near tie between two experts flips with the batch, and in a tiny model that moves a logit by up to 1.
    """
    config = tiny_config(name)
    num_experts = config.get("n_routed_experts") or config.get("num_local_experts")
    return {"num_experts_per_tok": num_experts, "n_group": 1, "topk_group": 1} if num_experts else {}


def tiny_tensors(name, seed=0):
    if name in TINY:
        return seeded_tensors(TINY[name], seed)
    file = FILE_BY_CHECKPOINT[name]
    config = file.CONFIGS[name]
    tensors = draw_tensors(file.shapes(config), seed, getattr(file, "DISTRIBUTIONS", None))
    return file.convert(config, tensors) if hasattr(file, "convert") else tensors


def recorded_logits(name):
    """Returns the FP32 logits of transformers at `POSITIONS`, and how far its own BF16 logits are from them."""
    file = FILE_BY_CHECKPOINT.get(name)
    path = Path(file.__file__).with_suffix(".npz") if file else Path(__file__).with_name("logits.npz")
    with np.load(path) as record:
        return record[name], record[f"{name}.bf16_error"]


def write_tiny(folder: Path, name="llama", *, seed=0, shards=1, change=dict, **overrides) -> Path:
    """`change` takes the tensors, and returns those to write. `overrides` go into config.json only."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tiny_config(name) | overrides))
    tensors = change(tiny_tensors(name, seed))
    if shards == 1:
        save_bfloat16(folder / "model.safetensors", tensors)
    else:
        files = {key: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, key in enumerate(tensors)}
        for file in set(files.values()):
            save_bfloat16(folder / file, {key: bits for key, bits in tensors.items() if files[key] == file})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    write_tokenizer(folder, VOCAB)
    return folder


def write_tiny_multimodal(folder: Path, name="qwen3_vl", **options) -> Path:
    """Writes the model that `write_tiny` does, with all that a router needs to take images for it."""
    write_tiny(folder, name, **options)
    FILE_BY_CHECKPOINT[name].write_media_files(folder, tiny_config(name))
    return folder


def write_tiny_paddle(folder: Path, name, *, stored_as="U16", change=dict, **overrides) -> Path:
    """Writes the same ERNIE model as `write_tiny`, in the layout of the -Paddle checkpoints."""
    write_tiny(folder, name, **{"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, **overrides})
    fusions = {
        "q_proj": ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
        "gate_proj": ("up_gate_proj", ("gate_proj", "up_proj")),
    }
    unfused = seeded_tensors(TINY[name])
    tensors = {}
    for key, bits in unfused.items():
        module = key.split(".")[-2]
        if module in ("k_proj", "v_proj", "up_proj"):
            continue
        if module in fusions:
            fused_module, members = fusions[module]
            bits = np.concatenate([unfused[key.replace(module, member)] for member in members])
            key = key.replace(module, fused_module)
        is_transposed = module not in ("embed_tokens", "moe_statics")
        tensors[key.replace("model.", "ernie.")] = bits.T if is_transposed else bits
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
    """Returns the first layers and tokens of the real model, whose outliers are what make 16-bit arithmetic hard."""
    folder = Path(__file__).resolve().parents[2] / ".tools" / "smollm2-slice"
    if (folder / "config.json").exists():
        return folder
    from pdserve.common.hub.download import find_model

    files = find_model(SMOLLM2, weights=True)
    config = files.read_json("config.json") | {"num_hidden_layers": SLICE_LAYERS, "vocab_size": SLICE_VOCAB}
    content = np.memmap(files.folder / "model.safetensors", np.uint8, "r")
    (header_size,) = struct.unpack("<Q", content[:8])
    header = json.loads(bytes(content[8 : 8 + header_size]))
    tensors = {}
    for key, shape in _shapes(config).items():
        start, end = (8 + header_size + offset for offset in header[key]["data_offsets"])
        tensors[key] = content[start:end].view(np.uint16).reshape(header[key]["shape"])[: shape[0]]
    folder.mkdir(parents=True, exist_ok=True)
    save_bfloat16(folder / "model.safetensors", tensors)
    write_tokenizer(folder, SLICE_VOCAB)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def seeded_tensors(config, seed=0):
    """Returns the BF16 bits of every tensor of a model like those in `TINY`."""
    return draw_tensors(_shapes(config), seed)


def _shapes(config):
    hidden = config["hidden_size"]
    model_type = config["model_type"]
    num_layers = config["num_hidden_layers"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", model_type.startswith("ernie")):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)

    dense_layers = config.get("mlp_only_layers", [0]) if "moe" in model_type else range(num_layers)
    is_dense_by_prefix = {f"model.layers.{layer}": layer in dense_layers for layer in range(num_layers)}
    if config.get("num_nextn_predict_layers"):
        shapes |= _mtp_shapes(config)
        if model_type == "glm4_moe":
            is_dense_by_prefix[f"model.layers.{num_layers}"] = False
        else:
            is_dense_by_prefix["model.mtp_block.0"] = True
    for prefix, is_dense in is_dense_by_prefix.items():
        shapes |= {f"{prefix}.{name}": shape for name, shape in _layer_shapes(config, is_dense).items()}
    return shapes


def _layer_shapes(config, is_dense):
    hidden = config["hidden_size"]
    model_type = config["model_type"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q_width = head_dim * config["num_attention_heads"]
    kv_width = head_dim * config["num_key_value_heads"]
    qkv = {
        "self_attn.q_proj": (q_width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
    }
    mlp = mlp_shapes("mlp", hidden, config["intermediate_size"]) if is_dense else _moe_shapes(config)
    linears = qkv | {"self_attn.o_proj": (hidden, q_width)} | mlp
    shapes = {f"{name}.weight": shape for name, shape in linears.items()}

    if config.get("use_bias") or config.get("mlp_bias"):
        shapes |= {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    elif model_type in ("qwen2", "glm4_moe"):
        shapes |= {f"{name}.bias": shape[:1] for name, shape in qkv.items()}

    shapes |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if model_type.startswith("qwen3") or config.get("use_qk_norm"):
        shapes |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}
    if not is_dense and model_type == "ernie4_5_moe":
        shapes["mlp.moe_statics.e_score_correction_bias"] = (1, config["moe_num_experts"])
    if not is_dense and model_type == "glm4_moe":
        shapes["mlp.gate.e_score_correction_bias"] = (config["n_routed_experts"],)
    return shapes


def _mtp_shapes(config):
    """Returns the tensors that the layer for multi-token prediction has besides those of a decoder layer."""
    hidden = config["hidden_size"]
    norm = (hidden,)
    projection = (hidden, 2 * hidden)
    table = (config["vocab_size"], hidden)
    if config["model_type"] == "ernie4_5_moe":
        shapes = {"emb_norm": norm, "hidden_norm": norm, "linear_proj": projection}
        return {f"model.mtp_{name}.0.weight": shape for name, shape in shapes.items()}
    shapes = {"enorm": norm, "hnorm": norm, "eh_proj": projection, "shared_head.norm": norm}
    shapes |= {"embed_tokens": table, "shared_head.head": table}  # GLM-4.5 has these copies of the decoder's.
    return {f"model.layers.{config['num_hidden_layers']}.{name}.weight": shape for name, shape in shapes.items()}


def _moe_shapes(config):
    hidden = config["hidden_size"]
    width = config["moe_intermediate_size"]
    count = config.get("num_experts") or config.get("moe_num_experts") or config["n_routed_experts"]
    shapes = {"mlp.gate": (count, hidden)}
    for expert in range(count):
        shapes |= mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    if shared := config.get("moe_num_shared_experts") or config.get("n_shared_experts"):
        shapes |= mlp_shapes("mlp.shared_experts", hidden, shared * width)
    return shapes
