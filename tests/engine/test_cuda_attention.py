"""The cuda kernel of grouped attention agrees with plain FP32, with windows, sinks and gates, in every kind of step."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdserve.engine.cache.groups import BlockLayout, CacheGroup
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.rope import Rope
from pdserve.engine.models.shard import Shard
from tests.support.steps import Pool

pytestmark = pytest.mark.gpu

NUM_BLOCKS = 1024
MAX_LENGTH = 1024
KV_SCALES = (0.02, 0.37)
EPS = 1e-5
# A step is each sequence's end in it, with decodes first, and whether all its tokens attend as decodes.
STEPS = [
    ({0: 700, 1: 2, 2: 61, 3: 299}, False),
    ({1: 3, 3: 300, 2: 330, 0: 703}, False),
    ({0: 704, 1: 4, 2: 331}, True),
    ({2: 332, 3: 304}, True),
]


def attention(heads, kv_heads, dim, **fields):
    plain = dict.fromkeys(("rope_interleaved", "qk_norm", "qkv_bias", "out_bias"), False)
    return GroupedAttention(1, heads, kv_heads, dim, Rope(rope_theta=1e4), **plain | fields)


CASES = {
    "window-sinks": (attention(16, 2, 64, window=128, sinks=True), False),
    "window-sinks-fp8": (attention(6, 2, 128, window=300, sinks=True, softmax_scale=0.13), True),
    "window-gate": (attention(2, 2, 256, window=21, output_gate=True), False),
    "sinks": (attention(16, 2, 64, sinks=True, softmax_scale=0.1), False),
    "sinks-fp8": (attention(16, 2, 64, sinks=True), True),
    "gate": (attention(10, 2, 256, output_gate=True, qk_norm=True, qk_norm_offset=1.0), False),
}


def expected_outputs(torch, mixer, projected, weights, fp8):
    """Returns [token, head * dim] for a whole sequence."""
    heads = projected.float().unflatten(1, (-1, mixer.head_dim))
    q, k, v = heads.split([heads.shape[1] - 2 * mixer.total_kv_heads, *[mixer.total_kv_heads] * 2], 1)
    gates = q[:, 1::2].sigmoid() if mixer.output_gate else 1
    q = q[:, ::2] if mixer.output_gate else q
    cos, sin = torch.from_numpy(mixer.rope.table(mixer.head_dim, len(q))).cuda()[:, :, None].unbind(1)

    def rotate(x, norm):
        if mixer.qk_norm:
            x = torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + weights[norm].float(), EPS)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    kv = [rotate(k, "k_norm"), v]
    if fp8:
        kv = [(x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in zip(kv, KV_SCALES, strict=True)]
    k, v = (x.repeat_interleave(mixer.total_heads // mixer.total_kv_heads, 1) for x in kv)
    positions = torch.arange(len(q), device="cuda")
    distances = positions[:, None] - positions
    is_hidden = (distances < 0) | (distances >= (mixer.window or MAX_LENGTH))
    scores = torch.einsum("qhd,khd->hqk", rotate(q, "q_norm"), k) * mixer.scale
    exponentials = scores.masked_fill(is_hidden, -math.inf).exp()
    sink_weights = weights["sinks"].float().exp()[:, None, None] if mixer.sinks else 0
    shares = exponentials / (exponentials.sum(-1, keepdim=True) + sink_weights)
    return (torch.einsum("hqk,khd->qhd", shares, v) * gates).flatten(1)


def make_kernel(torch, mixer, weights, fp8):
    """Returns the kernel of layer 3, its inputs and its sequences' blocks. A window's layer is in a page's second."""
    from pdserve.engine.backends.cuda.grouped_attention import GroupedAttentionKernel
    from pdserve.engine.backends.cuda.inputs import Inputs
    from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext

    shard = Shard()
    groups = [CacheGroup((0, 3), mixer.cache(shard))]
    if mixer.window:
        groups = [
            CacheGroup((4, 5), replace(mixer, window=None).cache(shard)),
            CacheGroup((0, 1, 2, 3), mixer.cache(shard)),
        ]
    layout = BlockLayout(groups, block_size=16, value_bytes=1 if fp8 else 2)
    inputs = Inputs(
        max_tokens=2 * MAX_LENGTH,
        max_samples=8,
        max_blocks=MAX_LENGTH // 16,
        block_size=16,
        vocab_size=1,
        window_blocks=layout.shape.window_blocks,
    )
    context = CudaKernelContext(
        shard=shard,
        layout=layout,
        block_size=16,
        max_model_len=MAX_LENGTH,
        norm_eps=EPS,
        fp8_kv=fp8,
        dtype=torch.bfloat16,
        inputs=inputs,
    )
    kernel = GroupedAttentionKernel(mixer, [SimpleNamespace(index=3, weights=weights)], context)
    inputs.buffer.allocate()
    memory = torch.full((NUM_BLOCKS, layout.block_bytes), 0xFF, dtype=torch.uint8, device="cuda")
    kernel.use_pool(memory.view(NUM_BLOCKS, mixer.total_kv_heads, 2, -1))

    def spoil(blocks, _):
        memory[blocks] = 0xFF

    capacity = SimpleNamespace(num_blocks=NUM_BLOCKS, shape=layout.shape)
    return kernel, inputs, Pool(SimpleNamespace(capacity=capacity, pool=SimpleNamespace(block_bytes=0, write=spoil)))


@pytest.mark.parametrize("case", CASES)
def test_chunks_decodes_and_drafts_match_fp32(case):
    torch = pytest.importorskip("torch")
    mixer, fp8 = CASES[case]

    def draw(*shape):
        return torch.randn(shape, device="cuda").to(torch.bfloat16)

    weights = {"kv_scales": KV_SCALES}
    if mixer.qk_norm:
        weights |= {"q_norm": draw(mixer.head_dim) / 4, "k_norm": draw(mixer.head_dim) / 4}
    if mixer.sinks:
        weights["sinks"] = draw(mixer.total_heads) * 2 + 4
    kernel, inputs, pool = make_kernel(torch, mixer, weights, fp8)
    num_heads = (1 + mixer.output_gate) * mixer.total_heads + 2 * mixer.total_kv_heads
    projected = draw(4, 704, num_heads * mixer.head_dim)
    expected = [expected_outputs(torch, mixer, rows, weights, fp8) for rows in projected]
    sequences = [pool.sequence([0] * MAX_LENGTH) for _ in projected]

    for ends, as_decodes in STEPS:
        items = {number: sequences[number].up_to(end, table_id=number + 1) for number, end in ends.items()}
        rows = torch.cat([projected[number, item.start : item.end] for number, item in items.items()])
        padded = torch.cat([rows, torch.full_like(rows[:2], math.nan)])
        kernel.plan(inputs.stage(list(items.values()), padded_rows=len(padded), as_decodes=as_decodes))
        inputs.buffer.upload()
        actual = kernel.run(3, kernel.store(3, padded))[: len(rows)].float()
        wanted = torch.cat([expected[number][item.start : item.end] for number, item in items.items()])
        assert ((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < (2e-2 if fp8 else 1e-2)
