"""The MTP layer of Qwen3.5 and Qwen3-Next. transformers leaves it unread, so it is built here from its classes."""

from copy import deepcopy

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

# These are the published modules, under the names that `MtpLayer` has for them.
_MODULES = {
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.fc": "eh_proj",
    "mtp.layers.0": "mtp_block",
    "mtp.norm": "post_norm",
}


class HybridMtp:
    """Has the part of `MtpModel` that `make_drafts.draft` uses."""

    def __init__(self, model):
        self._decoder = model.model
        self.shared_head = model.lm_head
        config = deepcopy(model.config)
        config.layer_types = ["full_attention"]
        config.mlp_only_layers = []
        self._layer = MtpLayer(config, type(self._decoder.layers[0]), type(self._decoder.norm), layer_idx=0)
        stored = load_file(f"{model.name_or_path}/model.safetensors")
        tensors = {
            module + name.removeprefix(published): tensor
            for name, tensor in stored.items()
            for published, module in _MODULES.items()
            if name.startswith(f"{published}.")
        }
        if num_experts := getattr(config, "num_experts", 0):
            _stack_experts(tensors, "mtp_block.mlp.experts", num_experts)
        self._layer.to(model.dtype).eval().load_state_dict(tensors)

    def forward_layer(self, index, hidden, positions, cache, *, input_ids):
        angles = self._decoder.rotary_emb(hidden, positions)
        # Without a mask, attention is causal.
        return self._layer(self._decoder.embed_tokens(input_ids), hidden, angles, None, positions, cache)


def _stack_experts(tensors, prefix, num_experts):
    gates, ups, downs = (
        torch.stack([tensors.pop(f"{prefix}.{expert}.{matrix}_proj.weight") for expert in range(num_experts)])
        for matrix in ("gate", "up", "down")
    )
    tensors[f"{prefix}.gate_up_proj"] = torch.cat([gates, ups], dim=1)
    tensors[f"{prefix}.down_proj"] = downs
