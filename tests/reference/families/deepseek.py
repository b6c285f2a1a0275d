"""The families with latent attention. Most have their real heads, and all have a small latent."""

from tests.reference.tensors import EOS, VOCAB, mlp_shapes

_SHAPE = {
    "vocab_size": VOCAB,
    "eos_token_id": EOS,
    "max_position_embeddings": 4096,
    "hidden_size": 128,
    "intermediate_size": 176,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
}
_V2 = {**_SHAPE, "model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "n_shared_experts": 2}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 8}

CONFIGS = {
    "deepseek_v2_lite": {
        **_V2,
        "q_lora_rank": None,
        "topk_method": "greedy",
        "n_group": 4,  # Greedy routing disregards the groups.
        "topk_group": 2,
        "rope_scaling": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    # FlashInfer does not take heads of these sizes.
    "deepseek_v2": {
        **_V2,
        **_GROUPS,
        "topk_method": "group_limited_greedy",
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 48,
        "v_head_dim": 80,
        "attention_bias": True,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.4},
    },
    "deepseek_v3": {
        **_SHAPE,
        **_GROUPS,
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_nextn_predict_layers": 1,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4_moe_lite": {
        **_SHAPE,
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "num_nextn_predict_layers": 1,
        # Each token takes every expert. Otherwise BF16 flips a choice here, which would widen the tolerance tenfold.
        "num_experts_per_tok": 8,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rms_norm_eps": 0.01,  # The inner norms must not take this.
        "rope_theta": 1e6,
        "rope_interleave": False,
    },
}


def shapes(config):
    hidden = config["hidden_size"]
    num_layers = config["num_hidden_layers"]
    table = (config["vocab_size"], hidden)
    found = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
    for layer in range(num_layers + config.get("num_nextn_predict_layers", 0)):
        modules = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), **_attention_modules(config)}
        tensors = {}
        if config.get("attention_bias"):
            for module in ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "self_attn.o_proj"):
                tensors[f"{module}.bias"] = modules[module][:1]
        if layer < config["first_k_dense_replace"]:
            modules |= mlp_shapes("mlp", hidden, config["intermediate_size"])
        else:
            modules |= _expert_modules(config)
            if config["model_type"] != "deepseek_v2":
                tensors["mlp.gate.e_score_correction_bias"] = (config["n_routed_experts"],)
        if layer == num_layers:
            modules |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,))
            modules |= {"eh_proj": (hidden, 2 * hidden), "embed_tokens": table, "shared_head.head": table}
        tensors |= {f"{module}.weight": shape for module, shape in modules.items()}
        found |= {f"model.layers.{layer}.{name}": shape for name, shape in tensors.items()}
    return found


def _attention_modules(config):
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    latent = config["kv_lora_rank"]
    query_width = heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    modules = {
        "kv_a_proj_with_mqa": (latent + config["qk_rope_head_dim"], hidden),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), latent),
        "o_proj": (hidden, heads * config["v_head_dim"]),
    }
    if rank := config["q_lora_rank"]:
        modules |= {"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,), "q_b_proj": (query_width, rank)}
    else:
        modules["q_proj"] = (query_width, hidden)
    return {f"self_attn.{name}": shape for name, shape in modules.items()}


def _expert_modules(config):
    hidden = config["hidden_size"]
    width = config["moe_intermediate_size"]
    modules = {"mlp.gate": (config["n_routed_experts"], hidden)}
    for expert in range(config["n_routed_experts"]):
        modules |= mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    return modules | mlp_shapes("mlp.shared_experts", hidden, config["n_shared_experts"] * width)
