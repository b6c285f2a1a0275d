"""Activations, routers, and experts with biases or in MXFP4, against plain FP32. TRITON_INTERPRET=1 uses a CPU."""

import os
from dataclasses import replace

import numpy as np
import pytest

from pdserve.engine.layers.activation import GELU_TANH, SILU, clamped_swiglu
from pdserve.engine.layers.ops import ExpertEpilogue
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import E2M1, Quantized
from pdserve.engine.quantization.mxfp4 import Mxfp4

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
# The interpreter does not round BF16 as a GPU does.
DTYPE = torch.float16 if DEVICE == "cpu" else torch.bfloat16
CLAMPED = clamped_swiglu(alpha=1.702, limit=1.5)

GPT_OSS = MoEConfig((), num_experts=32, top_k=4, width=8, least_sum=0.0, bias=("", ()), bias_in_logits=True)
DEEPSEEK_V2 = MoEConfig((), 160, top_k=6, width=8, num_groups=8, top_groups=3, group_score_experts=1, scale=16.0)
DEEPSEEK_V3 = MoEConfig((), 256, 8, 8, sigmoid=True, bias=("", ()), num_groups=8, top_groups=4, least_sum=1e-20)
KIMI_K2 = replace(DEEPSEEK_V3, num_experts=384, num_groups=1, top_groups=1)
QWEN3_NEXT = MoEConfig((), num_experts=512, top_k=10, width=8, least_sum=0.0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def draw(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def slots_of(tokens, padding=0):
    return torch.tensor([*range(tokens - padding), *[-1] * padding], dtype=torch.int32, device=DEVICE)


def assert_rows_close(actual, expected, tolerance):
    assert ((actual.float() - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def activated(gate_up, activation):
    gate, up = gate_up.chunk(2, -1)
    if activation == SILU:
        return torch.nn.functional.silu(gate) * up
    if activation == GELU_TANH:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=activation.limit)
    return gate * (activation.alpha * gate).sigmoid() * (up.clamp(-activation.limit, activation.limit) + 1)


def in_fp8(weight):
    """Returns a matrix with a scale for each row, and its weights in FP32."""
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return Quantized("fp8", codes.view(torch.uint8), scales), codes.float() * scales


def random_mxfp4(outputs, inputs):
    """Returns a matrix, and its weights in FP32. Its scales differ among groups and among rows."""
    codes = torch.randint(256, (outputs, inputs // 2), device=DEVICE)
    exponents = torch.randint(4, (outputs, inputs // 32), device=DEVICE) + torch.randint(2, (outputs, 1), device=DEVICE)
    exponents += 123 - round(np.log2(inputs) / 2)
    values = torch.tensor(E2M1, device=DEVICE)[torch.stack([codes & 15, codes >> 4], -1)].view(outputs, -1, 32)
    weights = (values * 2.0 ** (exponents[..., None] - 127)).flatten(1)
    return Mxfp4(codes=codes.byte(), exponents=exponents.byte()), weights


def random_routes(tokens, padding, *, num_experts, held, top_k):
    from pdserve.engine.backends.cuda.routing import choose, make_router

    router = make_router(draw(num_experts, 16).float(), None, MoEConfig((), num_experts, top_k, 8), held, DTYPE)
    return choose(draw(tokens, num_experts).float(), router, slots_of(tokens, padding))


def mixture(x, routes, gate_ups, downs, epilogue):
    total = torch.zeros_like(x).float()
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        inner = activated(x.float() @ gate_up.float().T + epilogue.gate_up_bias[expert], epilogue.activation)
        outputs = inner @ down.float().T
        if epilogue.down_bias is not None:
            outputs += epilogue.down_bias[expert]
        total += outputs * (routes.weights * (routes.experts == expert)).sum(1, keepdim=True)
    return total


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, CLAMPED], ids=lambda activation: activation.kind)
def test_an_activation_on_its_own(activation):
    from pdserve.engine.backends.cuda.activation import apply_activation

    gate_up = draw(5, 2 * 1100, dtype=torch.float32) * 3
    gate_up[0, 0] = gate_up[1, 1100] = np.nan
    actual = apply_activation(gate_up, activation)
    torch.testing.assert_close(actual, activated(gate_up, activation), atol=1e-5, rtol=1e-4, equal_nan=True)


# The numbers of tokens reach the GEMV, the skinny GEMM, cuBLAS, and the persistent GEMM or PyTorch's FP8 GEMM.
@pytest.mark.parametrize("tokens", [1, 5] if DEVICE == "cpu" else [1, 5, 70, 6000])
@pytest.mark.parametrize("form", ["16 bits", "weight-only", "w8a8"])
def test_a_gelu_mlp(form, tokens):
    from pdserve.engine.backends.cuda.linear import apply_linear, make_linear
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear

    x = draw(tokens, 128)
    weights = [draw(4096, 128) / 16, draw(32, 2048) / 8]
    linears = [make_linear([weight], []) for weight in weights]
    if form != "16 bits":
        matrices, weights = zip(*map(in_fp8, weights), strict=True)
        activations = "fp8" if form == "w8a8" else None
        linears = [make_quantized_linear(replace(each, activations=activations), None, draw(0)) for each in matrices]
    actual = apply_linear(apply_linear(x, linears[0], gated=True, activation=GELU_TANH), linears[1])
    # A SiLU would be off by a fifth.
    expected = activated(x.float() @ weights[0].float().T, GELU_TANH) @ weights[1].float().T
    assert (actual - expected).norm() < (0.07 if form == "w8a8" else 0.01) * expected.norm()


def test_a_shared_expert_s_gate():
    from pdserve.engine.backends.cuda.activation import scale_by_gate

    values, x, gate = draw(3, 200), draw(3, 200), draw(1, 200) / 8
    expected = values * (x.float() @ gate.float().T).sigmoid()
    assert_rows_close(scale_by_gate(values, x, gate), expected, 4e-3)


@pytest.mark.parametrize("tokens", [1, 3] if DEVICE == "cpu" else [1, 19, 260])
@pytest.mark.parametrize("moe", [GPT_OSS, DEEPSEEK_V2, DEEPSEEK_V3, KIMI_K2, QWEN3_NEXT], ids=lambda m: m.num_experts)
def test_published_routers_choose_as_the_host_does(moe, tokens):
    from pdserve.engine.backends.cuda.routing import make_router, route

    x = draw(tokens, 600)
    weight = draw(moe.num_experts, 600).float() / 16
    bias = draw(moe.num_experts).float() * (1 if moe.bias_in_logits else 0.02) if moe.bias else None
    routes = route(x, make_router(weight, bias, moe, range(moe.num_experts), DTYPE), slots_of(tokens))
    chosen, weights = moe.choose((x.float() @ weight.T).cpu().numpy(), None if bias is None else bias.cpu().numpy())
    assert routes.experts.tolist() == chosen.tolist()
    np.testing.assert_allclose(routes.weights.cpu().numpy(), weights, rtol=2e-4)
    if tokens > 1:
        assert routes.counts.tolist() == np.bincount(chosen.ravel(), minlength=moe.num_experts).tolist()


# The numbers of tokens meet each tiling. The rank holds three of five experts, and its widths fill no tile.
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (7, 2), (30, 0), (90, 0), (400, 0)])
@pytest.mark.parametrize("form", ["16 bits", "fp8", "mxfp4", "mxfp4-float16"])
def test_experts_with_biases(form, tokens, padding):
    from pdserve.engine.backends.cuda.experts import make_experts, mix
    from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
    from pdserve.engine.backends.cuda.quantized.mxfp4 import make_mxfp4_experts

    hidden, width = 288, 96
    dtype = torch.float16 if form == "mxfp4-float16" else DTYPE
    x = draw(tokens, hidden, dtype=dtype)
    routes = random_routes(tokens, padding, num_experts=5, held=range(1, 4), top_k=3)
    down_bias = None if form == "mxfp4-float16" else draw(3, hidden)
    epilogue = ExpertEpilogue(CLAMPED, gate_up_bias=draw(3, 2 * width, dtype=dtype), down_bias=down_bias)
    shapes = [(2 * width, hidden)] * 3 + [(hidden, width)] * 3
    weights = [draw(*shape) / shape[1] ** 0.5 for shape in shapes]
    if form == "16 bits":
        gates, ups = zip(*(weight.chunk(2) for weight in weights[:3]), strict=True)
        actual = mix(x, routes, make_experts(gates, ups, weights[3:], epilogue), None)
    elif form == "fp8":
        matrices, weights = zip(*map(in_fp8, weights), strict=True)
        actual = make_quantized_experts(matrices[:3], matrices[3:], dtype, epilogue).mix(x, routes, None)
    else:
        matrices, weights = zip(*(random_mxfp4(*shape) for shape in shapes), strict=True)
        actual = make_mxfp4_experts(matrices[:3], matrices[3:], epilogue, dtype).mix(x, routes, None)
    assert_rows_close(actual, mixture(x, routes, weights[:3], weights[3:], epilogue), 8e-3)


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
def test_mxfp4_experts_of_gpt_oss_s_size():
    """Only a full GPU and long loops bring out a race in a kernel's pipeline."""
    from pdserve.engine.backends.cuda.quantized.mxfp4 import make_mxfp4_experts

    gate_ups, gate_up_weights = zip(*[random_mxfp4(5760, 2880) for _ in range(4)] * 8, strict=True)
    downs, down_weights = zip(*[random_mxfp4(2880, 2880) for _ in range(4)] * 8, strict=True)
    epilogue = ExpertEpilogue(clamped_swiglu(alpha=1.702, limit=7.0), draw(32, 5760), draw(32, 2880))
    experts = make_mxfp4_experts(gate_ups, downs, epilogue, DTYPE)
    for tokens in (1, 3, 64, 160, 512, 2048):
        # Two inputs take turns, so that a kernel which starts too early finds the other one's values.
        cases = [(draw(tokens, 2880), random_routes(tokens, 0, num_experts=32, held=range(32), top_k=4)) for _ in "ab"]
        expected = [mixture(x, routes, gate_up_weights, down_weights, epilogue) for x, routes in cases]
        experts.mix(*cases[0], None)
        # Only in a graph are the launches quick enough for the kernels to overlap.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [experts.mix(x, routes, None) for x, routes in cases * 4]
        for _ in range(5):
            graph.replay()
            assert_rows_close(torch.cat(outputs), torch.cat(expected * 4), 8e-3)
