"""Loads backends in the test's own process, and lists the ones that this machine has."""

import importlib.metadata
import importlib.util

import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import load_backend
from pdserve.engine.backends.capacity import block_layout
from pdserve.engine.models.config import read_config
from pdserve.engine.models.proposer_choice import choose_proposer

CPU = {"backend": "paddle", "device": "cpu"}
CUDA = {"backend": "cuda"}

# These are values for a test's parameter `where`.
ON_GPUS = []
if importlib.util.find_spec("flashinfer"):
    ON_GPUS.append(pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu))
if any(importlib.metadata.distributions(name="paddlepaddle-gpu")):
    ON_GPUS.append(pytest.param({"backend": "paddle", "device": "gpu:0"}, id="paddle-gpu", marks=pytest.mark.gpu))
EVERYWHERE = [pytest.param(CPU, id="paddle"), *ON_GPUS]


def open_backend(folder, where=CPU, **settings):
    files = ModelFiles(folder, "")
    settings = EngineSettings(**{"num_gpu_blocks_override": 64, "max_num_seqs": 16, **where, **settings})
    spec = choose_proposer(read_config(files.read_json("config.json")), settings)
    return load_backend(files, spec, settings)


def blocks_for(folder, num_tokens, settings):
    """Returns the size of a pool that holds every page of a sequence, and a few of its states."""
    settings = EngineSettings(**settings)
    spec = choose_proposer(read_config(ModelFiles(folder, "").read_json("config.json")), settings)
    shape = block_layout(spec, settings).shape
    return ceil_div(num_tokens, settings.block_size) * shape.blocks_per_page + 3 * shape.state_blocks


def fill_with_nan(pool, blocks):
    pool.write(list(blocks), memoryview(b"\xff" * (pool.block_bytes * len(blocks))))
