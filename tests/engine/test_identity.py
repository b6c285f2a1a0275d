"""Identities are compared across releases. If a pinned value here changes, streams stop resuming across an upgrade."""

import json
import os
import shutil
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.identity import canonical_form
from pdserve.common.registry.records import Fingerprint, Member
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.client import EngineClient
from pdserve.engine.distributed.processes import Processes
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.models.config import read_config
from pdserve.engine.quantization.choice import choose_quantization
from pdserve.engine.step import ScheduledSequence
from tests.reference.checkpoints import TINY, write_tiny
from tests.support.backends import CPU, open_backend
from tests.support.quantized import FOLDER

CONFIGS = {
    "llama": "4b0af7a82fcd739c",
    "llama-biased-tied": "f0123e2b4ca88c53",
    "llama3-rope": "2c9eeb6b6dccd66b",
    "llama-yarn": "60a97982e348f978",
    "qwen2": "079317c1c5d0604d",
    "qwen3": "3e5bbd253188b07b",
    "ernie4_5": "6773366258682102",
    "llama-biased": "f15e1102a0b4d41a",
    "qwen3_moe": "2ae5362c69be40f1",
    "ernie4_5_moe": "9d7facc6b2b086b2",
    "glm4_moe": "97c693e624d201bf",
}
FORMATS = {
    "awq": "w-71a713dc69e256d4",
    "gptq-act-order": "w-7b8d101c324f6580",
    "fp8-blocks": "w-b3a68506eb9ecd21",
    "modelopt-nvfp4": "w-7de290af67763dc1",
    "compressed-tensors-mixed": "w-fb6d78e096e80be4",
}
# As the first release wrote it.
FIRST_RECORD = {
    "id": "node-1",
    "address": "h:1",
    "host": "h",
    "pod": None,
    "pid": 1,
    "backend": "cuda",
    "gpus": ["0: H100"],
    "model": "org/model",
    "served_model_name": "m",
    "revision": "a" * 40,
    "tokenizer": "t",
    "fingerprint": {"weights": "w", "config": "c", "kv_dtype": "bfloat16", "block_size": 16, "protocol": 2},
    "max_model_len": 99,
    "kv_blocks": 9,
    "kv_block_bytes": 1,
    "tensor_parallel_size": 1,
    "version": 1,
}


def test_the_canonical_form_is_pinned():
    @dataclass
    class Example:
        theta: float
        layers: tuple[int, ...]
        scale: float = 1.0

    expected = '{"kind":"example","value":{"layers":[1,2],"theta":10000},"version":1}'
    assert canonical_form("example", Example(1e4, (1, 2))) == expected


def test_the_identities_of_configs_are_pinned():
    assert {name: read_config(TINY[name]).digest() for name in CONFIGS} == CONFIGS


def test_the_identities_of_quantized_formats_are_pinned():
    found = {name: choose_quantization(ModelFiles(FOLDER / name, ""), EngineSettings()) for name in FORMATS}
    assert {name: quantization.identify("w") for name, quantization in found.items()} == FORMATS


def test_the_identities_of_weights_and_fingerprints_are_pinned():
    assert open_backend(FOLDER / "awq").weights.decoder == "3c94779eb2102a2219e08aba04ad72ef-71a713dc69e256d4"
    assert open_backend(FOLDER / "awq", load_format="dummy", seed=7).weights.decoder == "dummy-paddle-7-wint4"
    assert Fingerprint("w", "c", "bfloat16", 16, protocol=3).digest() == "4165bc5dbdff3813"


def test_a_new_field_of_a_mixer_changes_its_description_only_where_it_is_set():
    @dataclass(frozen=True)
    class LaterAttention(GroupedAttention):
        sliding_window: int | None = None

    attention = read_config(TINY["glm4_moe"]).layers[0].mixer
    later = LaterAttention(**vars(attention))
    assert later.describe() == attention.describe()
    assert replace(later, sliding_window=128).describe() != attention.describe()


def test_a_new_field_of_a_fingerprint_changes_its_digest_only_where_it_is_set():
    class LaterFingerprint(Fingerprint, frozen=True):
        layout: str = ""

    plain = Fingerprint("w", "c", "bfloat16", 16).digest()
    assert LaterFingerprint("w", "c", "bfloat16", 16).digest() == plain
    assert LaterFingerprint("w", "c", "bfloat16", 16, layout="x").digest() != plain


@pytest.mark.parametrize(
    "change", [{"kv_dtype": "float16"}, {"block_size": 32}, {"predictor": "own"}, {"protocol": 1000}]
)
def test_the_layout_of_kv_stops_loans_but_not_resumes(change):
    usual = Fingerprint("w", "c", "bfloat16", 16)
    other = msgspec.structs.replace(usual, **change)
    assert other.same_model(usual) and other.digest() != usual.digest()


def test_a_record_of_the_first_release_opens_and_keeps_every_field():
    written = msgspec.to_builtins(msgspec.json.decode(json.dumps(FIRST_RECORD), type=Member))
    written["fingerprint"] = {name: written["fingerprint"][name] for name in FIRST_RECORD["fingerprint"]}
    assert {name: written[name] for name in FIRST_RECORD} == FIRST_RECORD


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "fp8-blocks", "modelopt-nvfp4", None])
def test_loaded_weights_do_not_follow_their_file(tmp_path, name):
    folder = shutil.copytree(FOLDER / name, tmp_path / "model") if name else write_tiny(tmp_path)
    backend = open_backend(folder)
    step = [ScheduledSequence(0, 0, [5, 6, 7], [0], Sampling())]
    before = backend.logits(step)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert np.array_equal(backend.logits(step), before)


async def test_weights_that_change_while_the_ranks_load_are_refused(tmp_path, monkeypatch):
    path = write_tiny(tmp_path) / "model.safetensors"
    start = Processes.start

    async def start_and_change(*arguments):
        await start(*arguments)
        times = path.stat()
        path.write_bytes(path.read_bytes()[:-2] + bytes(2))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` would

    monkeypatch.setattr(Processes, "start", start_and_change)
    engine = EngineClient()
    try:
        with pytest.raises(UserError, match=r"model\.safetensors changed while the weights were loading"):
            await engine.start(
                "n", "error", ModelFiles(tmp_path, ""), EngineSettings(**CPU, num_gpu_blocks_override=8), "t"
            )
    finally:
        await engine.close()
