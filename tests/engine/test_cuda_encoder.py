"""The encoder's operations and M-RoPE on cuda agree with plain FP32. TRITON_INTERPRET=1 runs them on a CPU."""

import numpy as np
import pytest

from pdserve.engine.models.patch_grid import WindowRun
from tests.engine.test_cuda_kernels import DEVICE, assert_close, draw, integers, torch  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.gpu


@pytest.fixture
def ops(torch, draw):
    from pdserve.engine.backends.cuda.encoder_ops import CudaEncoderOps

    return CudaEncoderOps(draw(1).dtype, torch.device(DEVICE))


def rotate(torch, x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def test_layer_norm(torch, draw, ops):
    x = draw(5, 1152) + 3
    residual = draw(5, 1152)
    weight, bias = draw(2, 1152)
    total = x.float() + residual.float()
    normed, summed = ops.add_norm(x, residual, weight, bias, 1e-6)
    assert_close(summed, total)
    assert_close(normed, torch.nn.functional.layer_norm(total, [1152], weight.float(), bias.float(), 1e-6))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "swiglu"])
def test_activations(torch, draw, ops, activation):
    x = draw(12, 64)
    weight = draw(120, 64) / 8
    bias = draw(120)
    plain = x.float() @ weight.float().T + bias
    expected = {
        "gelu": torch.nn.functional.gelu(plain),
        "gelu_tanh": torch.nn.functional.gelu(plain, approximate="tanh"),
        "quick_gelu": plain * (1.702 * plain).sigmoid(),
        "swiglu": torch.nn.functional.silu(plain[:, :60]) * plain[:, 60:],
    }
    assert_close(ops.linear(x, weight, bias, activation), expected[activation], tolerance=8e-3)


def test_attention_in_windows_with_published_heads(torch, draw, ops):
    random = np.random.RandomState(0)
    angles = random.uniform(0, 6, (9, 18)).astype(np.float32)
    positions = random.randint(0, 9, (28, 2))
    qkv = draw(28, 3, 9, 72)
    patch_angles = torch.tensor(angles[positions].reshape(28, 1, 36), device=DEVICE)
    q, k = (rotate(torch, qkv[:, part], patch_angles.cos(), patch_angles.sin()) for part in (0, 1))
    window_of_patch = integers(torch, [0] * 4 + [1] * 12 + [2] * 12)
    scores = torch.einsum("qhd,khd->hqk", q, k) / 72**0.5
    weights = scores.masked_fill(window_of_patch[:, None] != window_of_patch, -np.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, qkv[:, 2].float()).flatten(1)

    rotation = ops.make_rotation(np.stack([np.cos(angles), np.sin(angles)], axis=1), positions)
    assert_close(ops.attend(qkv, rotation, [WindowRun(1, 4), WindowRun(2, 12)]), expected, tolerance=8e-3)


def test_mrope_turns_each_pair_by_its_own_axis(torch, draw):
    from pdserve.engine.backends.cuda.kernels import rope_and_store

    qkv = draw(4, 4 * 64)
    table = draw(9, 2, 32).float()
    axes = integers(torch, np.random.RandomState(0).randint(0, 3, 32).tolist())
    positions = integers(torch, [[5, 5, 5], [1, 1, 8], [2, 7, 2], [0, 3, 6]])
    cos, sin = table[positions[:, axes], :, torch.arange(32, device=DEVICE)][:, None].unbind(-1)
    expected = rotate(torch, qkv.view(4, 4, 64), cos, sin)

    queries = draw(4, 2, 64)
    pool = draw(1, 1, 2, 4, 64)
    rows = integers(torch, [0, 1, 2, 3])
    rope_and_store(qkv, rows, rows, table, (None, None), queries, pool[:, :, 0], 0.0, mrope=(positions, axes))
    assert_close(queries, expected[:, :2])
    assert_close(pool[0, 0, 0], expected[:, 2])
