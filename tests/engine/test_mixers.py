"""A new kind of mixer needs a spec, a kernel and a family, and no change to any file of pdserve."""

import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from safetensors.numpy import save_file

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.backends.limits import check_mixers
from pdserve.engine.layers.layer import MIXER_NORM
from pdserve.engine.layers.ops import row_parallel_linear
from pdserve.engine.layers.weights import LinearTarget, column_parallel, row_parallel
from pdserve.engine.models.config import read_config
from pdserve.engine.models.families.base import Family
from pdserve.engine.models.families.llama import LLAMA
from tests.engine.test_backends import logits_in_chunks
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import TINY, VOCAB, reference_prompt, write_tiny
from tests.support.backends import open_backend
from tests.support.plugins import install_plugin

CONFIG = TINY["llama"] | {"model_type": "hybrid"}
WIDTH = 8


@dataclass(frozen=True)
class Scaling:
    """A mixer that looks at no other token, and so has no cache. Its kernel multiplies by `factor`."""

    kind: ClassVar[str] = "scaling"
    num_weights = 0
    multiplies_per_pair = 0

    hidden_size: int
    factor: float

    def describe(self):
        return set_fields(self) | {"kind": self.kind}

    def divided_sizes(self, shard):
        return {"scaling width": WIDTH}

    def cache(self, shard):
        return None

    def weights(self, shard):
        hidden = self.hidden_size
        return [
            *column_parallel("up", LinearTarget("in"), shape=(WIDTH, hidden), rows=shard.part(WIDTH), has_bias=False),
            *row_parallel("down", LinearTarget("out"), shape=(hidden, WIDTH), shard=shard, has_bias=False),
        ]

    def fill_cache(self, ops, layer, x, residual):
        pass

    def forward(self, ops, layer, x, residual, *, sampled_only):
        x, residual = ops.norm_linear(x, residual, layer.weights[MIXER_NORM.name], layer.weights["in"])
        x = ops.run_mixer(layer.index, x)
        if sampled_only:
            x = ops.sampled_rows(x)
            residual = ops.sampled_rows(residual)
        return row_parallel_linear(ops, x, layer.weights["out"], residual)


class ScalingKernel:
    def __init__(self, mixer, layers, context):
        self._factor = mixer.factor

    def use_pool(self, pool):
        pass

    def plan(self, batch):
        pass

    def run(self, layer, queries):
        return queries * self._factor


def read_mixers(options, rope, num_layers):
    """The first layer has the new mixer, and the others have attention."""
    _, *attention = LLAMA.read_mixers(options, rope, num_layers)
    return [Scaling(options.count("hidden_size"), options.read("factor", float)), *attention]


HYBRID = Family("hybrid", LLAMA.architectures, LLAMA.defaults, read_mixers=read_mixers)


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    install_plugin(
        tmp_path,
        monkeypatch,
        name="hybrid_plugin",
        source=f"from {__name__} import HYBRID, ScalingKernel",
        entry_points={
            "pdserve.families": {"hybrid": "HYBRID"},
            "pdserve.mixer_kernels": {"paddle.scaling": "ScalingKernel"},
        },
    )


def write_hybrid(folder, factor):
    def without_first_attention(tensors):
        return {name: bits for name, bits in tensors.items() if "layers.0.self_attn" not in name}

    write_tiny(folder, change=without_first_attention, **CONFIG, factor=factor)
    random = np.random.default_rng(0)
    hidden = CONFIG["hidden_size"]
    mixer = {
        "model.layers.0.up.weight": random.normal(0, 0.1, (WIDTH, hidden)).astype(np.float32),
        "model.layers.0.down.weight": random.normal(0, 0.1, (hidden, WIDTH)).astype(np.float32),
    }
    save_file(mixer, folder / "mixer.safetensors")
    (folder / "model.safetensors").rename(folder / "rest.safetensors")
    weight_map = dict.fromkeys(mixer, "mixer.safetensors")
    index = {"weight_map": weight_map | {"model.norm.weight": "rest.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_the_other_layers_are_unchanged_and_only_they_have_pages(tmp_path):
    def silence_first_attention(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight"][:] = 0
        return tensors

    llama = open_backend(write_tiny(tmp_path / "llama", change=silence_first_attention))
    hybrid = open_backend(write_hybrid(tmp_path / "hybrid", factor=0))
    prompt = reference_prompt(VOCAB)
    assert distance(logits_in_chunks(hybrid, prompt), logits_in_chunks(llama, prompt)) < 1e-6
    assert hybrid.pool.block_bytes * 2 == llama.pool.block_bytes


def test_the_new_kernel_runs_and_its_weights_are_divided_among_ranks(tmp_path):
    silent, _ = run_ranks(write_hybrid(tmp_path / "silent", factor=0), size=1)
    folder = write_hybrid(tmp_path / "scaled", factor=3)
    whole, _ = run_ranks(folder, size=1)
    divided, _ = run_ranks(folder, size=2)
    assert distance(whole, silent) > 0.1
    assert distance(divided, whole) < 1e-5


def test_the_identity_covers_every_layer_s_mixer():
    changes = [{"factor": 1}, {"factor": 2}, {"factor": 1, "rope_theta": 5.0}]
    assert len({read_config(CONFIG | change).digest() for change in changes}) == len(changes)


def test_a_backend_without_a_kernel_for_it_refuses_the_model():
    spec = read_config(CONFIG | {"factor": 1})
    check_mixers("paddle", spec)
    with pytest.raises(UserError, match="the cuda backend has no kernel for this model's scaling layers"):
        check_mixers("cuda", spec)
