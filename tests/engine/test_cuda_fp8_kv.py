"""The kernels that write and read FP8 KV agree with PyTorch's own conversion."""

import numpy as np
import pytest

from tests.support.decode_attention import prepare_attention, table_offsets

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_every_16_bit_value_is_stored_as_the_nearest_and_none_overflows(torch):
    from pdserve.engine.backends.cuda.kernels import rope_and_store

    for dtype in (torch.bfloat16, torch.float16):
        values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).view(32, 8, 256)
        finite = values.nan_to_num(0, 0, 0)  # An infinite key would be NaN after its rotation.
        qkv = torch.cat([finite, finite, values], 1).flatten(1).cuda()
        no_rotation = torch.tensor([[1.0] * 128 + [0.0] * 128], device="cuda")
        positions = torch.zeros(32, dtype=torch.int32, device="cuda")
        slots = torch.arange(32, dtype=torch.int32, device="cuda")
        pool = torch.zeros(1, 8, 2, 32, 256, dtype=torch.uint8, device="cuda")
        queries = qkv.new_empty(32, 8, 256)
        rope_and_store(qkv, positions, slots, no_rotation, (None, None), queries, pool[:, :, 0], 0.0, (0.25, 1.0))
        stored = pool[0].cpu().view(torch.float8_e4m3fn).float().permute(1, 2, 0, 3)
        expected = torch.stack([finite.float() * 4, values.float()]).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("lengths", "magnitude"), [([1], 1), ([1300], 1e6), ([64, 65, 1, 700, 17], 1e-6)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size"), [(9, 3, 64, 5), (32, 8, 128, 16), (20, 1, 128, 1), (2, 2, 256, 96)]
)
def test_decode_attention(torch, heads, kv_heads, dim, block_size, lengths, magnitude):
    """Queries of the extreme magnitudes lie outside FP16's range, and the keys' scale makes up for that."""
    key_scale = 0.01 / magnitude
    value_scale = 0.37
    offsets = table_offsets(lengths, block_size)
    blocks = torch.randperm(offsets[-1]).int()
    queries = (torch.randn(len(lengths), heads, dim) * magnitude).bfloat16()
    pool = torch.randint(256, (len(blocks), kv_heads, 2, 2, block_size, dim), dtype=torch.uint8)
    is_nan = (pool & 0x7F) == 0x7F
    pool[is_nan] = 0
    expected = []
    for query, table, length in zip(queries.float(), blocks.split(np.diff(offsets).tolist()), lengths, strict=True):
        first_unused_slot = (length - 1) % block_size + 1
        pool[table[-1], :, :, :, first_unused_slot:] = 0xFF
        kv = pool[table, :, 1].view(torch.float8_e4m3fn).float().permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]
        keys, values = kv.repeat_interleave(heads // kv_heads, 1)
        expected.append((query[:, None] @ keys.mT * key_scale / dim**0.5).softmax(-1) @ values * value_scale)

    keys = pool.cuda()[:, :, 1, 0]
    attend = prepare_attention(queries.cuda(), keys, blocks.cuda(), lengths, scales=(key_scale, value_scale))
    for actual, row in zip(attend().cpu(), expected, strict=True):
        assert (actual - row[:, 0]).norm() / row.norm() < 4e-3
