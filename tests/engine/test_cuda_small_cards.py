"""The products on a GPU that is told that it has only the shared memory of an L40S."""

import pytest

from pdserve.engine.layers.routing import MoEConfig
from tests.engine.test_cuda_quantized import DEVICE, random_matrix

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter has no shared memory")]

L40S_BYTES = 101_376
HIDDEN = 2048
WIDTH = 768
EXPERTS = 8


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def draw(torch, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def run_with_limit(work, limit_bytes):
    """Returns the results, and the most shared memory that a launched kernel took."""
    from triton.runtime import JITFunction

    from pdserve.engine.backends.cuda import experts, kernels
    from pdserve.engine.backends.cuda.quantized import gemm

    run = JITFunction.run
    taken = []

    def run_and_record(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=warmup, **options)
        if not warmup:
            taken.append(compiled.metadata.shared)
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run_and_record)
        for module in (kernels, experts, gemm):
            patch.setattr(module, "shared_memory_bytes", lambda device: limit_bytes)
        return work(), max(taken)


def assert_same_with_less_memory(torch, work):
    own_bytes = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    expected, usual_bytes = run_with_limit(work, own_bytes)
    # Where the usual kernels would fit an L40S, a still lower limit takes a stage from them.
    limit_bytes = min(L40S_BYTES, usual_bytes - 1)
    results, taken_bytes = run_with_limit(work, limit_bytes)
    assert taken_bytes <= limit_bytes
    for result, usual in zip(results, expected, strict=True):
        assert usual.isfinite().all() and usual.any()
        assert torch.equal(result, usual)


FORMS = [None, "int8", "int4-groups-zeros", "fp4", "fp8", "fp8-blocks", "w8a8"]


@pytest.mark.parametrize("form", FORMS)
def test_experts_give_the_same_bits_with_fewer_stages(torch, form):
    from pdserve.engine.backends.cuda import experts
    from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
    from pdserve.engine.backends.cuda.routing import make_router, route

    if form:
        gate_ups = [random_matrix(torch, form, 2 * WIDTH, HIDDEN)[0] for _ in range(EXPERTS)]
        downs = [random_matrix(torch, form, HIDDEN, WIDTH)[0] for _ in range(EXPERTS)]
        mix = make_quantized_experts(gate_ups, downs, torch.bfloat16).mix
    else:
        gates, ups = (list(draw(torch, EXPERTS, WIDTH, HIDDEN) / 50) for _ in range(2))
        held = experts.make_experts(gates, ups, list(draw(torch, EXPERTS, HIDDEN, WIDTH) / 50))

        def mix(x, routes, shared):
            return experts.mix(x, routes, held, shared)

    mixture = MoEConfig((), num_experts=EXPERTS, top_k=2, width=WIDTH)
    router = make_router(draw(torch, EXPERTS, HIDDEN).float() / 50, None, mixture, range(EXPERTS), torch.bfloat16)
    inputs = [draw(torch, tokens, HIDDEN) for tokens in (40, 200, 4096)]  # one for each tiling
    routes = [route(x, router, torch.arange(len(x), dtype=torch.int32, device="cuda")) for x in inputs]
    assert_same_with_less_memory(torch, lambda: [mix(x, each, None) for x, each in zip(inputs, routes, strict=True)])


@pytest.mark.parametrize("form", FORMS)
def test_a_linear_layer_gives_the_same_bits_with_fewer_stages(torch, form):
    from pdserve.engine.backends.cuda.linear import apply_linear, make_linear
    from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear

    matrix, weights = random_matrix(torch, form or "int8", 6144, HIDDEN)
    layer = make_quantized_linear(matrix, None, draw(torch, 0)) if form else make_linear([weights.bfloat16()], [])
    inputs = [draw(torch, tokens, HIDDEN) for tokens in (16, 64, 128, 256)]  # one for each tiling
    assert_same_with_less_memory(torch, lambda: [apply_linear(x, layer) for x in inputs])
