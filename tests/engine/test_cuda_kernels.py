"""The Triton kernels agree with plain FP32, on random inputs and odd sizes. TRITON_INTERPRET=1 runs them on a CPU."""

import os
import struct
from dataclasses import replace

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.backends.sampling import noise_key, scores
from pdserve.engine.layers.routing import MoEConfig
from tests.support.decode_attention import prepare_attention, table_offsets

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"

SOFTMAX = MoEConfig((), num_experts=11, top_k=3, width=72)
BIASED = MoEConfig((), num_experts=64, top_k=6, width=72, least_sum=1e-12, bias=("", ()))
GROUPED = replace(BIASED, num_experts=15, top_k=4, sigmoid=True, num_groups=5, top_groups=2, scale=2.5)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def draw(torch, request):
    # The interpreter does not round BF16 as a GPU does.
    dtype = getattr(torch, "float16" if DEVICE == "cpu" else getattr(request, "param", "bfloat16"))
    return lambda *shape: torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(actual, expected, tolerance=4e-3):
    assert (actual.float() - expected).norm() / expected.norm() < tolerance


def integers(torch, values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight.float()


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("width", [100, 4096])
def test_add_norm(draw, width, added):
    from pdserve.engine.backends.cuda.kernels import add_norm

    x = draw(7, width)
    residual = draw(7, width)
    weight = draw(width)
    total = x.float() + residual.float() * added
    normed, summed = add_norm(x, residual if added else None, weight, 1e-5)
    assert_close(summed, total)
    assert_close(normed, rms_norm(total, weight))


def test_embed_takes_a_fed_token_from_the_samples(torch, draw):
    from pdserve.engine.backends.cuda.kernels import embed

    table = draw(9, 100)
    tokens, feeds, samples = (integers(torch, values) for values in ([8, 0, 0, 3], [-1, 1, 0, -1], [5, 7]))
    assert torch.equal(embed(table, tokens, feeds, samples), table[[8, 7, 5, 3]])


@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 64, 65])
@pytest.mark.parametrize(
    ("outputs", "inputs", "biased"),
    [(14, 100, True), (128, 4096, False), (66, 9000, True), (4102, 600, True), (6150, 512, False)],
)
@pytest.mark.parametrize(("gated", "before"), [(False, None), (True, None), (False, "norm"), (True, "sum and norm")])
def test_linear(torch, draw, tokens, outputs, inputs, biased, gated, before):
    from pdserve.engine.backends.cuda.linear import apply_linear, make_linear, norm_linear

    x = draw(tokens, inputs)
    weight = draw(outputs, inputs) / inputs**0.5
    bias = draw(outputs)
    linear = make_linear([weight], [bias] if biased else [])
    x_fp32 = x.float()
    if before:
        norm_weight = draw(inputs)
        residual = draw(tokens, inputs) if before == "sum and norm" else None
        summed = x_fp32 if residual is None else x_fp32 + residual.float()
        actual, total = norm_linear(x, residual, norm_weight, 1e-5, linear, gated=gated)
        assert_close(total, summed)
        x_fp32 = rms_norm(summed, norm_weight)
    else:
        actual = apply_linear(x, linear, gated=gated)
    expected = x_fp32 @ weight.float().T + bias.float() * biased
    if gated:
        expected = torch.nn.functional.silu(expected[:, : outputs // 2]) * expected[:, outputs // 2 :]
    assert_close(actual, expected, 8e-3 if gated and tokens > 1 else 4e-3)  # Those round the values in between.


# These sizes give partial tiles on every side, a last band of fewer tiles, and several rounds.
@pytest.mark.parametrize(
    ("draw", "tokens", "outputs", "inputs"),
    [("bfloat16", 65, 8, 8), ("float16", 1, 136, 200), ("bfloat16", 1301, 3400, 328)],
    indirect=["draw"],
)
def test_gated_gemm(torch, draw, tokens, outputs, inputs):
    from pdserve.engine.backends.cuda.gated_gemm import multiply

    if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper runs this kernel")
    x = draw(tokens, inputs)
    weight = draw(2 * outputs, inputs) / inputs**0.5
    gates, ups = (x.float() @ weight.float().T).chunk(2, -1)
    assert_close(multiply(x, weight), torch.nn.functional.silu(gates) * ups)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("tokens", [1, 64, 65, 1030])
def test_a_product_and_its_residual_sum_up_wherever_they_are_added(draw, tokens, biased):
    from pdserve.engine.backends.cuda.linear import linear_onto, make_linear

    x = draw(tokens, 100)
    weight = draw(70, 100) / 10
    bias = draw(70)
    residual = draw(tokens, 70)
    expected = x.float() @ weight.float().T + bias.float() * biased + residual.float()
    parts = linear_onto(x, make_linear([weight], [bias] * biased), residual)
    assert_close(sum(part.float() for part in parts if part is not None), expected)


@pytest.mark.parametrize("scales", [None, (0.3, 7.0)])
@pytest.mark.parametrize(("kv_heads", "dim", "block_size"), [(3, 64, 5), (8, 128, 16), (1, 256, 96)])
def test_gathering_lays_contexts_end_to_end(torch, draw, kv_heads, dim, block_size, scales):
    from pdserve.engine.backends.cuda.gathering import gather

    if scales and DEVICE == "cpu":
        pytest.skip("the interpreter runs no PTX")
    lengths = [40, 1, 100, 17]  # The first is a decode's, and is left out.
    offsets = table_offsets(lengths, block_size)
    blocks = torch.randperm(offsets[-1], device=DEVICE).int()
    pool = draw(offsets[-1], kv_heads, 2, 2, block_size, dim)
    pool[blocks[offsets[2]], 0, 1, 1, 0, 3] = np.nan
    pool = pool.to(torch.float8_e4m3fn) if scales else pool
    all_kv = pool[:, :, 1].float()[blocks].permute(2, 0, 3, 1, 4).flatten(1, 2)  # [k|v, key, kv_head, dim]
    expected = torch.cat([all_kv[:, offsets[n] * block_size :][:, : lengths[n]] for n in (1, 2, 3)], 1)
    expected *= torch.tensor(scales or (1, 1), device=DEVICE)[:, None, None, None]
    expected[:, 1, 0, 3] = torch.tensor([np.nan, 0])

    out = draw(2, 118, kv_heads, dim)
    gather(
        (pool.view(torch.uint8) if scales else pool)[:, :, 1, 0],
        block_tables=blocks,
        table_offsets=integers(torch, offsets[1:4]),
        key_offsets=integers(torch, [0, 1, 101, 118]),
        num_sequences=3,
        max_length=100,
        out=out,
        scales=scales,
    )
    torch.testing.assert_close(out, expected.to(out.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(9, 3, 64, False), (20, 10, 128, True)])
def test_rope_and_store(torch, draw, heads, kv_heads, dim, normed):
    from pdserve.engine.backends.cuda.kernels import rope_and_store

    qkv = draw(4, (heads + 2 * kv_heads) * dim)
    rope = draw(9, 2, dim // 2).float()
    norms = (draw(dim), draw(dim)) if normed else (None, None)
    positions, slots = (torch.tensor(v, dtype=torch.int32, device=DEVICE) for v in ([8, 0, 3, 1], [13, 2, 24, -1]))
    pool = torch.zeros_like(draw(5, kv_heads, 3, 2, 5, dim))
    q, k, v = qkv.float().view(4, -1, dim).split([heads, kv_heads, kv_heads], 1)

    def rotate(x, weight):
        low, high = (rms_norm(x, weight) if normed else x).chunk(2, -1)
        cos, sin = rope[positions.long(), :, None].unbind(1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    expected = pool.float()
    for token, slot in enumerate([13, 2, 24]):
        expected[slot // 5, :, 1, :, slot % 5] = torch.stack([rotate(k, norms[1])[token], v[token]], 1)
    queries = draw(4, heads, dim)
    rope_and_store(qkv, positions, slots, rope, norms, queries, pool[:, :, 1, 0], 1e-5)
    assert_close(queries, rotate(q, norms[0]))
    assert_close(pool, expected)


@pytest.mark.parametrize("lengths", [[1], [1300], [64, 65, 1, 700, 17], [5] * 70 + [400]])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size"), [(9, 3, 64, 5), (32, 8, 128, 16), (20, 1, 128, 1), (2, 2, 256, 96)]
)
def test_decode_attention(torch, draw, heads, kv_heads, dim, block_size, lengths):
    offsets = table_offsets(lengths, block_size)
    blocks = torch.randperm(offsets[-1], device=DEVICE).int()
    queries = draw(len(lengths), heads, dim) * 2
    pool = draw(len(blocks), kv_heads, 2, 2, block_size, dim)
    expected = []
    for query, table, length in zip(queries.float(), blocks.split(np.diff(offsets).tolist()), lengths, strict=True):
        first_unused_slot = (length - 1) % block_size + 1
        pool[table[-1], :, :, :, first_unused_slot:] = np.nan
        kv = pool[table, :, 1].float().permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]
        keys, values = kv.repeat_interleave(heads // kv_heads, 1)
        expected.append((query[:, None] @ keys.mT / dim**0.5).softmax(-1) @ values)

    attend = prepare_attention(queries, pool[:, :, 1, 0], blocks, lengths)
    for _ in range(2):  # The first run must leave the scratch fit for the second.
        for actual, row in zip(attend(), expected, strict=True):
            assert_close(actual, row[:, 0])


def slots_of(torch, tokens, padding=0):
    return torch.tensor([*range(tokens - padding), *[-1] * padding], dtype=torch.int32, device=DEVICE)


def router_of(draw, moe, hidden, held=None):
    """Returns a router, and the FP32 weight that it was made from."""
    from pdserve.engine.backends.cuda.routing import make_router

    coarse = draw(moe.num_experts, hidden)
    weight = coarse.float() * 1.001 / hidden**0.5
    bias = draw(moe.num_experts).float() * 0.02 if moe.bias else None
    return make_router(weight, bias, moe, held or range(moe.num_experts), coarse.dtype), weight


@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (2, 1), (19, 4)])
@pytest.mark.parametrize(("moe", "held"), [(SOFTMAX, range(11)), (BIASED, range(16, 32)), (GROUPED, range(15))])
def test_the_device_routes_as_the_host_does_and_padding_takes_no_expert(torch, draw, moe, held, tokens, padding):
    from pdserve.engine.backends.cuda.routing import route

    torch.manual_seed(tokens)  # A near tie could go either way.
    x = draw(tokens, 200)
    router, weight = router_of(draw, moe, 200, held)
    routes = route(x, router, slots_of(torch, tokens, padding))
    bias = None if router.bias is None else router.bias.cpu().numpy()
    chosen, weights = moe.choose((x.float() @ weight.T).cpu().numpy(), bias)
    expected = np.where(np.isin(chosen, held), chosen - held.start, -1)
    expected[tokens - padding :] = -1
    assert routes.experts.tolist() == expected.tolist()
    np.testing.assert_allclose(routes.weights.cpu().numpy(), weights, rtol=2e-4)
    if routes.counts is not None:
        listed = [sorted(pairs[:count].tolist()) for pairs, count in zip(routes.pairs, routes.counts, strict=True)]
        assert listed == [np.flatnonzero(expected == expert).tolist() for expert in range(len(held))]


@pytest.mark.parametrize("moe", [SOFTMAX, GROUPED])
def test_a_token_chooses_distinct_experts_whatever_its_values(torch, draw, moe):
    from pdserve.engine.backends.cuda.routing import route

    x = draw(19, 200)
    x[:5] = np.nan
    x[5:10, 3] = np.inf
    x[10:] = 0
    routes = route(x, router_of(draw, moe, 200)[0], slots_of(torch, 19))
    assert all(len({*row} & {*range(moe.num_experts)}) == moe.top_k for row in routes.experts.tolist())


# Each tiling is chosen for one of these numbers of tokens.
@pytest.mark.parametrize("draw", ["bfloat16", "float16"], indirect=True)
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (2, 1), (19, 4), (70, 0), (300, 0)])
@pytest.mark.parametrize(
    ("hidden", "width", "held", "with_shared"), [(200, 72, range(2, 7), False), (256, 512, None, True)]
)
def test_mix(torch, draw, hidden, width, held, with_shared, tokens, padding):
    from pdserve.engine.backends.cuda.experts import make_experts, mix
    from pdserve.engine.backends.cuda.routing import route

    router, _ = router_of(draw, replace(SOFTMAX, num_experts=7), hidden, held)
    gates, ups = ([draw(width, hidden) / hidden**0.5 for _ in router.held] for _ in range(2))
    downs = [draw(hidden, width) / width**0.5 for _ in router.held]
    x = draw(tokens, hidden)
    shared = draw(tokens, hidden) / 8 if with_shared else None
    routes = route(x, router, slots_of(torch, tokens, padding))
    expected = shared.float() if with_shared else torch.zeros_like(x).float()
    for expert, (gate, up, down) in enumerate(zip(gates, ups, downs, strict=True)):
        inner = torch.nn.functional.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
        expected += inner @ down.float().T * (routes.weights * (routes.experts == expert)).sum(1, keepdim=True)
    error = mix(x, routes, make_experts(gates, ups, downs), shared).float() - expected
    assert (error.norm(dim=1) <= 6e-3 * expected.norm(dim=1)).all()


def sample_on_device(torch, logits, samplings):
    from pdserve.engine.backends.cuda.sampler import PARAMETER_FORMAT, sample

    rows = [(s.temperature and 1 / s.temperature, s.top_p, s.top_k, 0, noise_key(s.seed, 7)) for s in samplings]
    packed = bytearray(b"".join(struct.pack(PARAMETER_FORMAT, *row) for row in rows))
    out = torch.full([len(rows)], -1, dtype=torch.int32, device=DEVICE)
    sample(logits, torch.frombuffer(packed, dtype=torch.int32).to(DEVICE), out)
    return out.tolist()


@pytest.mark.parametrize("vocab", [1001, 9000 if DEVICE == "cpu" else 151936])
def test_the_sampler_picks_what_the_numpy_form_picks(torch, draw, vocab):
    kinds = [(0, 0, 1), (1, 0, 1), (0.7, 0, 0.9), (1.5, 0, 0.1), (1, 1, 1), (2, 40, 1), (1, 900, 0.5), (1e-4, 0, 0.9)]
    samplings = [Sampling(*kind, seed=seed * 2**62 + 5) for kind in kinds for seed in range(4)]
    logits = draw(len(samplings), vocab) * 3
    logits[1::2] -= 20  # These rows are negative throughout.
    rows = logits.float().cpu().numpy()
    for row, sampling, token in zip(rows, samplings, sample_on_device(torch, logits, samplings), strict=True):
        scored = scores(row, sampling, 7)
        assert scored.max() - scored[token] < 1e-3, sampling


def test_the_sampler_ends_with_a_valid_token_whatever_the_logits(torch, draw):
    logits = draw(12, 1001)
    logits[:3] = np.nan
    logits[3:6, 5] = np.inf
    logits[6:9] = -np.inf
    logits[9:] = 0
    samplings = [Sampling(), Sampling(1.0, 5, 0.5), Sampling(1.0, 0, 0.5)] * 4
    assert all(0 <= token < 1001 for token in sample_on_device(torch, logits, samplings))
