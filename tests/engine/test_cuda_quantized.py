"""The products of quantized matrices against plain FP32, on random codes and odd sizes, and within whole models."""

import os

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import E2M1, E4M3, INT4_MIDDLE, LARGEST, Quantized
from pdserve.engine.quantization.schemes import SCHEMES
from tests.engine.test_backends import REFERENCE, logits_in_chunks
from tests.reference.checkpoints import reference_prompt, write_tiny
from tests.support.backends import CPU, CUDA, open_backend

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"

# The kind, the columns of a group (0 for all), whether it has zero points, and what inputs are rounded to.
FORMS = {
    "int8": ("int8", 0, False, None),
    "int8-groups-zeros": ("int8", 64, True, None),
    "int4": ("int4", 0, False, None),
    "int4-groups-zeros": ("int4", 128, True, None),
    "int4-odd-groups": ("int4", 24, True, None),
    "fp8-weights": ("fp8", 128, False, None),
    "fp4": ("fp4", 16, False, None),
    "fp8": ("fp8", 0, False, "fp8"),
    "fp8-blocks": ("fp8", 128, False, "fp8"),
    "w8a8": ("int8", 0, False, "int8"),
    "w8a8-groups": ("int8", 32, False, "int8"),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def draw(torch, request):
    torch.manual_seed(0)
    dtype = getattr(torch, "float16" if DEVICE == "cpu" else getattr(request, "param", "bfloat16"))
    return lambda *shape: torch.randn(shape, device=DEVICE).to(dtype)


def random_matrix(torch, form, outputs, inputs, *, shuffled=False):
    """A matrix of at least so many inputs, and its weights in FP32."""
    kind, group, with_zeros, activations = FORMS[form]
    groups = -(-inputs // (group or inputs))
    inputs, random = groups * (group or inputs), np.random.default_rng(torch.randint(1 << 30, ()).item())
    low, high, dtype = {"int8": (-128, 128, np.int8), "fp8": (0, 256, np.uint8)}.get(kind, (0, 16, np.uint8))
    codes = random.integers(low, high, (outputs, inputs)).astype(dtype)
    zeros = random.integers(low, high, (outputs, groups)).astype(dtype) if with_zeros else None
    if kind == "fp8":
        codes[np.isnan(E4M3[codes])] = 0
    values = {"fp8": E4M3, "fp4": E2M1}[kind][codes] if "fp" in kind else codes.astype(np.float32)
    values -= zeros.repeat(inputs // groups, 1) if with_zeros else INT4_MIDDLE * (kind == "int4")
    size, factors = 1 / float(values.std()) / inputs**0.5, None
    scales = wide = (random.uniform(0.5, 1.5, (outputs, groups)) * size).astype(np.float32)
    if kind == "fp4":
        scales = random.integers(0, 127, (outputs, groups)).astype(np.uint8)
        factors = (random.uniform(0.5, 1.5, outputs) * size / 100).astype(np.float32)
        wide = E4M3[scales] * factors[:, None]
    weights, order = values * wide.repeat(inputs // groups, 1), None
    if shuffled:
        order = random.permutation(inputs).astype(np.int32)
        weights = weights[:, order.argsort()]
    placed = [
        None if array is None else torch.tensor(array, device=DEVICE) for array in (codes, scales, zeros, factors)
    ]
    return Quantized(kind, *placed, activations, order), torch.tensor(weights, device=DEVICE)


def as_taken(torch, x, matrix, tokens):
    """A product's FP32 input, rounded wherever the cuda backend rounds it."""
    from pdserve.engine.backends.cuda.quantized.packed import has_fp8_tensor_cores

    kind = matrix.activations
    if not kind or tokens == 1 or (kind == "fp8" and not has_fp8_tensor_cores()):
        return x
    grouped = x.unflatten(1, (-1, matrix.group))
    scales = grouped.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST[kind]
    codes = (grouped / scales).round() if kind == "int8" else (grouped / scales).to(torch.float8_e4m3fn).float()
    return (codes * scales).flatten(1)


def gate(torch, halves):
    gates, ups = halves.float().chunk(2, -1)
    return torch.nn.functional.silu(gates) * ups


def assert_rows_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert ((actual.float() - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def worst_row(results, expected):
    return np.max([((each - expected).norm(dim=1) / expected.norm(dim=1)).max().item() for each in results])


@pytest.mark.parametrize("form", FORMS)
def test_every_code_decodes_to_its_value(torch, draw, form):
    from pdserve.engine.backends.cuda.quantized.linear import dequantize
    from pdserve.engine.backends.cuda.quantized.packed import pack

    matrix, weights = random_matrix(torch, form, 37, 600)
    largest = weights.abs().max().item()
    torch.testing.assert_close(
        dequantize(pack(matrix), torch.empty_like(weights).ravel()), weights, rtol=2e-5, atol=1e-7 * largest
    )


@pytest.mark.parametrize("form", ["int4", "int4-groups-zeros", "fp4", "int8", "fp8-blocks"])
def test_a_weight_takes_its_bits_and_little_more(torch, draw, form):
    from pdserve.engine.backends.cuda.quantized.packed import pack

    packed = pack(random_matrix(torch, form, 16, 1024)[0])
    bits = 8 * (packed.words.nbytes + packed.scales.nbytes) / (16 * 1024)
    assert bits <= (4.5 if "4" in form else 8.25)


@pytest.mark.parametrize("form", ["w8a8", "w8a8-groups", "fp8", "fp8-blocks"])
def test_an_input_takes_the_nearest_code_whatever_its_size(torch, draw, form):
    from pdserve.engine.backends.cuda.quantized.activations import quantize_input
    from pdserve.engine.backends.cuda.quantized.packed import pack

    matrix = random_matrix(torch, form, 2, 384)[0]
    if not (packed := pack(matrix)).activations:
        pytest.skip("this GPU has no FP8 products")
    x = draw(6, 384)
    x *= torch.tensor([0, 1e-4, 1e-2, 1, 1e2, 1e4], device=DEVICE)[:, None]
    rounded = quantize_input(x, packed)
    kept = rounded.codes.float() * rounded.scales.repeat_interleave(matrix.group, 1)
    least = (as_taken(torch, x.float(), matrix, 6) - x).abs()
    assert ((kept - x).abs() <= least + 1e-5 * x.float().abs()).all()


# The numbers of tokens meet each tiling. Long rows use split-K, and 208 outputs suit PyTorch's FP8 GEMM.
@pytest.mark.parametrize(
    ("draw", "tokens", "outputs", "inputs", "fused"),
    [
        ("float16", 1, 70, 100, False),
        ("bfloat16", 1, 38, 4500, True),
        ("bfloat16", 2, 38, 2300, False),
        ("float16", 17, 70, 1600, True),
        ("bfloat16", 100, 70, 1300, False),
        ("bfloat16", 130, 208, 592, True),
        ("float16", 260, 70, 100, False),
        ("bfloat16", 260, 48, 300, True),
    ],
    indirect=["draw"],
)
@pytest.mark.parametrize("form", FORMS)
def test_linear(torch, draw, form, outputs, inputs, fused, tokens):
    from pdserve.engine.backends.cuda.linear import apply_linear, apply_pending_gate, norm_linear
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear

    matrix, weights = random_matrix(torch, form, outputs, inputs)
    x, bias = draw(tokens, weights.shape[1]), draw(outputs) if outputs > 38 else None
    linear, wide = make_quantized_linear(matrix, bias, draw(0)), x.float()
    if fused:
        gain, residual = draw(x.shape[1]), draw(*x.shape)
        wide += residual
        actual, total = norm_linear(x, residual, gain, 1e-5, linear, gated=True)
        assert_rows_close(total, wide, 4e-3)
        wide *= (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
    else:
        actual = apply_linear(x, linear)
    if tokens <= 256 or matrix.scales.shape[1] == 1:
        wide = as_taken(torch, wide, matrix, tokens)
    expected = wide @ weights.T + (0 if bias is None else bias)
    tolerance = 1e-2 if matrix.activations == "fp8" else 6e-3  # FP8 tensor cores keep fewer bits of their sums.
    assert_rows_close(
        apply_pending_gate(actual), gate(torch, expected) if fused else expected, tolerance * (1 + 2 * fused)
    )


@pytest.mark.parametrize("form", [None, "int4-groups-zeros", "fp8", "fp8-blocks", "w8a8"])
def test_any_layer_applies_a_gate_that_was_left_to_it(torch, draw, form):
    from pdserve.engine.backends.cuda.linear import PendingGate, apply_linear, make_linear
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear

    (matrix, weights), halves = random_matrix(torch, form or "int8", 48, 384), draw(70, 768)
    halves[3] = 0
    linear = make_quantized_linear(matrix, None, draw(0)) if form else make_linear([weights.to(halves.dtype)], [])
    expected = as_taken(torch, gate(torch, halves), matrix, 70) @ weights.T
    assert_rows_close(apply_linear(PendingGate(halves), linear), expected, 8e-3)


@pytest.mark.parametrize("tokens", [1, 5, 260])
def test_columns_in_activation_order(torch, draw, tokens):
    from pdserve.engine.backends.cuda.linear import norm_linear
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear

    matrix, weights = random_matrix(torch, "int4-groups-zeros", 70, 1152, shuffled=True)
    linear, x, gain = make_quantized_linear(matrix, None, draw(0)), draw(tokens, 1152), draw(1152)
    expected = torch.nn.functional.rms_norm(x.float(), [1152], gain.float(), 1e-5) @ weights.T
    assert_rows_close(norm_linear(x, None, gain, 1e-5, linear)[0], expected, 8e-3)


# The numbers of tokens meet each tiling.
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (7, 2), (40, 0), (150, 0)])
@pytest.mark.parametrize(
    ("form", "shuffled"),
    [*((form, False) for form in ("int8", "fp4", "fp8", "fp8-blocks", "w8a8")), ("int4-groups-zeros", True)],
)
def test_experts(torch, draw, form, shuffled, tokens, padding):
    from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
    from pdserve.engine.backends.cuda.routing import choose, make_router

    hidden, width = (384, 128) if FORMS[form][1] == 128 else (208, 80)
    x, shared = draw(tokens, hidden), draw(tokens, hidden) / 8
    router = make_router(draw(6, hidden).float() / 16, None, MoEConfig((), 6, 4, width), range(2, 5), x.dtype)
    slots = torch.tensor([*range(tokens - padding), *[-1] * padding], dtype=torch.int32, device=DEVICE)
    routes, expected, gate_ups, downs = choose(draw(tokens, 12).float(), router, slots), shared.float(), [], []
    for expert in range(3):
        gate_up, first = random_matrix(torch, form, 2 * width, hidden, shuffled=shuffled)
        down, second = random_matrix(torch, form, hidden, width, shuffled=shuffled and expert > 0)
        inner = gate(torch, as_taken(torch, x.float(), gate_up, tokens) @ first.T).to(x.dtype).float()
        shares = (routes.weights * (routes.experts == expert)).sum(1, keepdim=True)
        expected += as_taken(torch, inner, down, tokens) @ second.T * shares
        gate_ups.append(gate_up)
        downs.append(down)
    actual = make_quantized_experts(gate_ups, downs, x.dtype).mix(x, routes, shared)
    # A tie in the first rounding may go either way, and then all of that token's second rounding differs.
    of_a_row, of_all = {None: (1.2e-2, 6e-3), "int8": (3e-2, 6e-3), "fp8": (0.1, 2.5e-2)}[FORMS[form][3]]
    assert_rows_close(actual, expected, of_a_row)
    assert (actual - expected).norm() < of_all * expected.norm()


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize("form", ["int8", "int4-groups-zeros", "fp4", "fp8", "fp8-blocks"])
def test_products_of_a_real_model_s_sizes(torch, draw, form):
    """Only a full GPU and long loops bring out a race in a kernel's pipeline."""
    from pdserve.engine.backends.cuda.linear import apply_linear
    from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear
    from pdserve.engine.backends.cuda.routing import choose, make_router

    rounds, errors = FORMS[form][3], {}
    for outputs, inputs in [(5120, 2048), (2048, 4096)]:
        matrix, weights = random_matrix(torch, form, outputs, inputs)
        linear = make_quantized_linear(matrix, None, draw(0))
        for tokens in (1, 5, 64, 128, 256, 2048):
            x = draw(tokens, inputs)
            errors[outputs, tokens] = worst_row([apply_linear(x, linear) for _ in range(5)], x.float() @ weights.T)

    pairs = [(random_matrix(torch, form, 1536, 2048), random_matrix(torch, form, 2048, 768)) for _ in range(3)]
    held = make_quantized_experts(*([pairs[n % 3][side][0] for n in range(128)] for side in (0, 1)), torch.bfloat16)
    router = make_router(draw(128, 2048).float(), None, MoEConfig((), 128, 8, 768), range(128), torch.bfloat16)
    for tokens in (1, 64, 512, 4096):
        x, expected = draw(tokens, 2048), 0
        routes = choose(draw(tokens, 256).float(), router, torch.arange(tokens, dtype=torch.int32, device=DEVICE))
        for number, ((_, first), (_, second)) in enumerate(pairs):
            shares = (routes.weights * (routes.experts % 3 == number)).sum(1, keepdim=True)
            expected += gate(torch, x.float() @ first.T) @ second.T * shares
        errors["experts", tokens] = worst_row([held.mix(x, routes, None) for _ in range(5)], expected)
    # The reference's inputs are not rounded here.
    assert not {case: error for case, error in errors.items() if not error < (0.1 if rounds else 0.012)}


def test_experts_of_unequal_widths_are_refused(torch, draw):
    from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts

    gate_ups = [random_matrix(torch, "int4-groups-zeros", 256, 128)[0]] * 2
    downs = [random_matrix(torch, "int4-groups-zeros", 128, width, shuffled=True)[0] for width in (128, 256)]
    with pytest.raises(UserError, match="desc_act"):
        make_quantized_experts(gate_ups, downs, torch.bfloat16)


@pytest.mark.skipif(DEVICE == "cpu", reason="the backend needs a GPU")
@pytest.mark.parametrize("name", ["llama-biased", "ernie4_5_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_gives_the_logits_that_it_gives_on_paddle(torch, tmp_path, scheme, name):
    folder, prompt = write_tiny(tmp_path, name), reference_prompt(256)
    expected, logits = (
        logits_in_chunks(open_backend(folder, where, quantization=scheme, max_num_seqs=4), prompt)
        for where in (CPU, CUDA)
    )
    error, change = (np.linalg.norm(each - expected) / np.linalg.norm(expected) for each in (logits, REFERENCE[name]))
    print(f"{scheme} on {name}: relative error {error:.2g}; the scheme itself changes the logits by {change:.2g}")
    # BF16's last bits decide how an input is rounded, so there the two differ as much as rounding changes either.
    assert error <= 1.5 * REFERENCE[f"{name}.bf16_error"] + change * ("fp8" in scheme or scheme == "w8a8")
