"""Gives the tensors of ERNIE-4.5-VL's checkpoints the names and shapes that they have in a model of transformers.

Baidu's checkpoints, and those that transformers saves by default, number a layer's vision experts on from its text
experts, store both routers as [hidden, expert], and stack the routers' biases in one tensor.
"""

import re
from functools import partial

from pdserve.common.errors import UserError
from pdserve.engine.layers.modality_moe import TEXT_MODULE, VISION_MODULE, ModalityMoESpec
from pdserve.engine.models.checkpoint import Checkpoint
from pdserve.engine.models.spec import ModelSpec

_EXPERT = re.compile(r"(?<=\.mlp\.)experts\.(\d{1,9})\.")
_RESAMPLER_STAGES = {"0": "fc1", "2": "fc2", "3": "ln"}
_RESAMPLER_STAGE = re.compile(r"(?<=_linear\.)[023](?=\.)")
_ROUTERS = {"gate.weight": f"{TEXT_MODULE}.gate.weight", "gate.weight_1": f"{VISION_MODULE}.gate.weight"}
_BIAS = "moe_statics.e_score_correction_bias"


def rearrange_ernie_vl(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """Other models' checkpoints are left as they are."""
    mixtures = {layer.prefix: layer.mlp for layer in spec.layers if isinstance(layer.mlp, ModalityMoESpec)}
    if not mixtures:
        return
    if any(name.startswith("ernie.") for name in checkpoint.names):
        raise UserError("ERNIE-4.5-VL in Paddle's layout is not supported; use the checkpoint whose name ends in -PT")
    for prefix in mixtures:
        for stored_name, name in _ROUTERS.items():
            if f"{prefix}.mlp.{stored_name}" in checkpoint:
                checkpoint.transpose(f"{prefix}.mlp.{stored_name}", f"{prefix}.mlp.{name}")
        if f"{prefix}.mlp.{_BIAS}" in checkpoint:
            names = [f"{prefix}.mlp.{module}.gate.{_BIAS}" for module in (TEXT_MODULE, VISION_MODULE)]
            checkpoint.split_rows(f"{prefix}.mlp.{_BIAS}", names)
    num_experts = next(iter(mixtures.values())).config.num_experts
    checkpoint.rename(partial(_rename, num_experts=num_experts))


def _rename(name: str, *, num_experts: int) -> str:
    root, _, rest = name.removeprefix("model.").partition(".")
    if root == "vision_model":
        return f"model.vision_tower.{rest}"
    if root == "resampler_model":
        return f"model.{root}." + _RESAMPLER_STAGE.sub(lambda stage: _RESAMPLER_STAGES[stage[0]], rest)

    def rename_expert(match: re.Match[str]) -> str:
        expert = int(match[1])
        if expert < num_experts:
            return f"{TEXT_MODULE}.experts.{expert}."
        return f"{VISION_MODULE}.experts.{expert - num_experts}."

    return _EXPERT.sub(rename_expert, name)
