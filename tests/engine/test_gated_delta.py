"""What steps do to recurrent states, and which of these models' options are refused. `test_families.py` has logits."""

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.limits import check_cuda_limits
from pdserve.engine.models.config import read_config
from tests.engine.test_backends import PROMPT, assert_close, logits_in_chunks
from tests.engine.test_sharding import distance
from tests.reference.checkpoints import recorded_logits, tiny_config, tiny_tensors, write_tiny
from tests.reference.tensors import from_bfloat16
from tests.support.backends import EVERYWHERE, fill_with_nan, open_backend
from tests.support.steps import Pool

NAME = "qwen3_5"
BLOCK_SIZE = 24  # A state then leaves a part of its last block unused.


@pytest.fixture(scope="module", params=EVERYWHERE)
def loaded(request, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp(NAME), NAME)
    return open_backend(folder, request.param, block_size=BLOCK_SIZE)


@pytest.fixture
def backend(loaded):
    fill_with_nan(loaded.pool, range(loaded.capacity.num_blocks))
    return loaded


def blocks_of(state):
    return np.frombuffer(state, np.int32).tolist()


def read(backend, blocks):
    found = np.empty((len(blocks), backend.pool.block_bytes), np.uint8)
    backend.pool.read(list(blocks), memoryview(found).cast("B"))
    return found


@pytest.mark.parametrize("beside_a_chunk", [False, True])
def test_a_sequence_goes_on_from_the_state_after_any_draft(backend, beside_a_chunk):
    pool = Pool(backend, BLOCK_SIZE)
    sequence = pool.sequence(PROMPT)
    backend.logits([sequence.up_to(145, sampling=None)])
    chunks = [pool.sequence(PROMPT).up_to(40, sampling=None)] if beside_a_chunk else []
    logits = backend.logits([sequence.up_to(149, drafts=3), *chunks])
    assert_close(logits[2:], NAME, backend, [4, 5])
    for position in (149, 148, 147, 146):
        sequence.position = position
        assert_close(backend.logits([sequence.up_to(150, in_place=False)]), NAME, backend, [6])


@pytest.mark.parametrize(("num_tokens", "drafts"), [(1, 0), (3, 2), (5, 0), (70, 0)])
def test_a_step_writes_all_of_its_new_states_and_no_other(backend, num_tokens, drafts):
    sequence = Pool(backend, BLOCK_SIZE).sequence(PROMPT)
    backend.logits([sequence.up_to(20, sampling=None)])
    all_blocks = range(backend.capacity.num_blocks)
    before = read(backend, all_blocks)
    item = sequence.up_to(20 + num_tokens, drafts=drafts, in_place=False)
    backend.logits([item])
    after = read(backend, all_blocks)
    new_blocks = blocks_of(b"".join(item.states_out))
    assert set(np.flatnonzero((before != after).any(axis=1))) - set(item.blocks) == set(new_blocks)
    # These blocks may be lent, so nothing that they held before may be left in them.
    assert np.isfinite(after[new_blocks].view(np.float32)).all()


def test_a_state_has_one_layout_on_every_backend(backend):
    """After one token, the first layer's S is an outer product, and its history has only that token's inputs."""
    tensors = {name.removeprefix("model.language_model."): from_bfloat16(x) for name, x in tiny_tensors(NAME).items()}
    x = tensors["embed_tokens.weight"][PROMPT[0]]
    x = x / np.sqrt(np.mean(x**2)) * (1 + tensors["layers.0.input_layernorm.weight"])
    inputs = tensors["layers.0.linear_attn.in_proj_qkv.weight"] @ x
    convolved = inputs * tensors["layers.0.linear_attn.conv1d.weight"][:, 0, -1]
    activated = (convolved / (1 + np.exp(-convolved))).reshape(-1, 16)
    betas = 1 / (1 + np.exp(-tensors["layers.0.linear_attn.in_proj_b.weight"] @ x))
    expected = np.zeros((8, 25, 16))
    for head, beta in enumerate(betas):
        qkv_heads = [head // 2, 4 + head // 2, 8 + head]
        _, key, value = activated[qkv_heads]
        expected[head, :16] = np.outer(key / np.linalg.norm(key), beta * value)
        expected[head, -3:] = inputs.reshape(-1, 16)[qkv_heads]

    item = Pool(backend, BLOCK_SIZE).sequence(PROMPT).up_to(1)
    backend.logits([item])
    blocks = read(backend, blocks_of(item.states_out[0])).view(np.float32)
    shards = np.hstack(blocks.reshape(len(blocks), 2, -1))
    heads = shards[:, : 4 * 32 * 16].reshape(8, 32, 16)
    found, keys, updates, scalars = np.split(heads, [25, 28, 31], axis=1)
    found[:, :16] = np.exp(scalars[:, :, :1]) * found[:, :16] + keys.transpose(0, 2, 1) @ updates
    assert distance(found, expected) < (1e-4 if backend.dtype == "float32" else 1e-2)


@pytest.mark.parametrize("start", [137, 147])
def test_pending_tokens_from_another_backend_count(backend, start):
    """Each head's matrix is rewritten as the sum of a scaled one and of three pending tokens."""
    sequence = Pool(backend, BLOCK_SIZE).sequence(PROMPT)
    item = sequence.up_to(start, sampling=None)
    backend.logits([item])
    step = [sequence.up_to(148, in_place=False)]
    expected = backend.logits(step)
    state_blocks = blocks_of(item.states_out[0])
    blocks = read(backend, state_blocks).view(np.float32).reshape(len(state_blocks), 2, -1)
    shards = np.hstack(blocks)
    heads = shards[:, : 2 * 4 * 32 * 16].reshape(2, -1, 32, 16)
    matrices, _, keys, updates, scalars = np.split(heads, [16, 25, 28, 31], axis=2)
    keys[:], updates[:] = np.random.RandomState(0).standard_normal((2, *keys.shape))
    scalars[..., :2] = [-1, 3]
    matrices[:] = (matrices - keys.swapaxes(2, 3) @ updates) * np.e
    backend.pool.write(state_blocks, memoryview(np.stack(np.hsplit(shards, len(blocks)))).cast("B"))
    assert distance(backend.logits(step), expected) < (1e-4 if backend.dtype == "float32" else 3e-2)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(
    ("name", "settings"),
    [(NAME, {"quantization": "wint8", "kv_cache_dtype": "fp8"}), ("qwen3_next", {"quantization": "wint8"})],
    ids=str,
)
def test_quantized_models_stay_near_the_exact_ones(tmp_path, name, settings, where):
    backend = open_backend(write_tiny(tmp_path, name), where, **settings)
    recorded, _ = recorded_logits(name)
    assert 1e-3 < distance(logits_in_chunks(backend, PROMPT), recorded) < 0.1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"linear_value_head_dim": 64}, "linear_value_head_dim and linear_key_head_dim differ"),
        ({"linear_num_value_heads": 6}, "linear_num_key_heads that divides linear_num_value_heads"),
        ({"linear_num_key_heads": 1}, "num_key_value_heads that divides linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 1}, "no valid linear_conv_kernel_dim"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"full_attention_interval": 3}, "no full_attention layer"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ({"linear_key_head_dim": 96, "linear_value_head_dim": 96}, "cuda backend takes a linear_key_head_dim"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, words):
    with pytest.raises(UserError, match=words):
        check_cuda_limits(read_config(tiny_config("qwen3_next") | changes), EngineSettings())
