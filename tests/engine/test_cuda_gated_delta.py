"""The kernels of the gated delta rule agree with a plain loop in FP64. TRITON_INTERPRET=1 runs them on a CPU."""

import numpy as np
import pytest

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.layers.gated_delta import MAX_PENDING, Projections
from pdserve.engine.step import ScheduledSequence
from tests.engine.test_cuda_kernels import DEVICE

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

# The interpreter does not round BF16 as a GPU does, and is slow.
DTYPE = torch.float16 if DEVICE == "cpu" else torch.bfloat16
DIM = 16 if DEVICE == "cpu" else 128
KEY_HEADS = 2
VALUE_HEADS = 4
SHARDS = 2
CONV_WIDTH = 4
HISTORY_END = DIM + 3 * (CONV_WIDTH - 1)
STATE_ROWS = HISTORY_END + 2 * MAX_PENDING + 1
FIRST_ROW = STATE_ROWS
ROWS_PER_BLOCK = 56
LAYER_ROWS = slice(FIRST_ROW, FIRST_ROW + VALUE_HEADS // SHARDS * STATE_ROWS)
STATE_BLOCKS = ceil_div(LAYER_ROWS.stop, ROWS_PER_BLOCK)
QKV_WIDTH = (2 * KEY_HEADS + VALUE_HEADS) * DIM
WIDTH = QKV_WIDTH + VALUE_HEADS * DIM
EPS = 1e-6


class Rig:
    """One layer, whose states lie scattered over a pool that is NaN everywhere else."""

    def __init__(self):
        torch.manual_seed(0)
        self.pool = torch.full((40 * STATE_BLOCKS, SHARDS, ROWS_PER_BLOCK, DIM), torch.nan)
        self._free = iter(torch.randperm(len(self.pool)).int().split(STATE_BLOCKS))
        self.conv = torch.randn(CONV_WIDTH, QKV_WIDTH) / 2
        self.a_log = torch.tensor([-7.0, -4.0, -2.0, 3.0])
        self.dt_bias = torch.randn(VALUE_HEADS)
        self.output_norm = 1 + torch.randn(DIM) / 4

    def item(self, num_tokens, *, drafts=0, has_state=True, in_place=True, pending=2):
        states_out = [next(self._free).numpy().tobytes() for _ in range(1 + drafts)]
        item = ScheduledSequence(0, 0, [0] * num_tokens, [], drafts=drafts, states_out=states_out)
        if has_state:
            item.state_in = states_out[0] if in_place else next(self._free).numpy().tobytes()
            state = torch.randn(VALUE_HEADS, STATE_ROWS, DIM) / 4
            by_key_head = state.view(KEY_HEADS, -1, STATE_ROWS, DIM)
            by_key_head[:, 1:, DIM:] = by_key_head[:, :1, DIM:]
            state[:, HISTORY_END:-1].unflatten(1, (2, MAX_PENDING))[:, :, pending:] = 0
            state[:, -1] = 0
            state[:, -1, :2] = torch.tensor([-0.3 * pending, pending])
            self.pool[places(item.state_in)] = state.view(SHARDS, -1, DIM)
        return item

    def run(self, step, projected, *, all_short):
        """Returns the outputs and the pool."""
        from pdserve.engine.backends.cuda.gated_delta.chunks import run_long_sequences
        from pdserve.engine.backends.cuda.gated_delta.decodes import run_short_sequences
        from pdserve.engine.backends.cuda.gated_delta.heads import LayerTensors, Sizes
        from pdserve.engine.backends.cuda.gated_delta.table import make_table

        sizes = Sizes(
            key_heads=KEY_HEADS,
            value_heads=VALUE_HEADS,
            dim=DIM,
            conv_width=CONV_WIDTH,
            state_rows=STATE_ROWS,
            num_shards=SHARDS,
            rows_per_block=ROWS_PER_BLOCK,
            state_blocks=STATE_BLOCKS,
            norm_eps=EPS,
        )
        tensors = {name: getattr(self, name) for name in ("pool", "conv", "a_log", "dt_bias", "output_norm")}
        layer = LayerTensors(
            first_state_row=FIRST_ROW, **{name: x.to(DEVICE, copy=True) for name, x in tensors.items()}
        )
        table = torch.from_numpy(make_table(step, state_blocks=STATE_BLOCKS, all_short=all_short)).to(DEVICE)
        projections = Projections(*projected.to(DEVICE).split(WIDTH, dim=1))
        out = torch.full((len(projected), VALUE_HEADS * DIM), torch.nan, dtype=DTYPE, device=DEVICE)
        run_short_sequences(projections, layer, sizes, table=table, out=out, max_sequences=len(step) + 1)
        run_long_sequences(projections, layer, sizes, table=table, out=out)
        return out.cpu(), layer.pool.cpu()

    def expect(self, step, projected):
        """Returns the same as `run`, token by token."""
        pool = self.pool.clone()
        outputs = torch.full((len(projected), VALUE_HEADS * DIM), torch.nan)
        rows = iter(range(len(projected)))
        for item in step:
            state = torch.zeros(VALUE_HEADS, STATE_ROWS, DIM)
            if item.state_in:
                state = merged(self.pool[places(item.state_in)]).view_as(state)
            unkept = [None] * (len(item.tokens) - len(item.states_out))
            for state_out in unkept + item.states_out:
                row = next(rows)
                outputs[row], state = self._advance(state.double(), projected[row].double())
                if state_out:
                    pool[places(state_out)] = state.float().view(SHARDS, -1, DIM)
        return outputs, pool

    def _advance(self, state, projected):
        qkv, z, b, a = projected.split([QKV_WIDTH, VALUE_HEADS * DIM, VALUE_HEADS, VALUE_HEADS])
        matrix, history, none_pending = state.tensor_split([DIM, HISTORY_END], dim=1)
        window = torch.cat([history.view(VALUE_HEADS, -1, 3, DIM), by_value_head(qkv)[:, None]], dim=1)
        taps = by_value_head(self.conv.T).movedim(-1, 1)
        query, key, value = torch.nn.functional.silu((window * taps).sum(1)).split(1, dim=1)
        query = query / (query.square().sum(-1, keepdim=True) + EPS).sqrt() / DIM**0.5
        key = key / (key.square().sum(-1, keepdim=True) + EPS).sqrt()
        matrix = matrix * torch.exp(-self.a_log.exp() * torch.nn.functional.softplus(a + self.dt_bias))[:, None, None]
        matrix = matrix + key.mT * (value - key @ matrix) * b.sigmoid()[:, None, None]
        output = query @ matrix
        output = output / (output.square().mean(-1, keepdim=True) + EPS).sqrt() * self.output_norm
        new_state = torch.cat([matrix, window[:, 1:].flatten(1, 2), none_pending], dim=1)
        return output.flatten() * torch.nn.functional.silu(z), new_state


def by_value_head(channels):
    """Turns [channel, ...] into [value head, q|k|v, dim, ...]."""
    parts = channels.unflatten(0, (-1, DIM)).split([KEY_HEADS, KEY_HEADS, VALUE_HEADS])
    return torch.stack([part.repeat_interleave(VALUE_HEADS // len(part), dim=0) for part in parts], dim=1)


def merged(shards):
    """Takes a state as [shard, row, dim], and returns the same state without pending tokens."""
    state = shards.reshape(VALUE_HEADS, STATE_ROWS, DIM).clone()
    keys, updates, scalars = state[:, HISTORY_END:].split(MAX_PENDING, dim=1)
    assert torch.equal(keys.any(dim=2).sum(1), scalars[:, 0, 1])
    state[:, :DIM] = scalars[:, :, :1].exp() * state[:, :DIM] + keys.mT @ updates
    state[:, HISTORY_END:] = 0
    return state.view_as(shards)


def places(state):
    """Returns the index of the layer's part of a state in the pool, which selects [shard, row, dim]."""
    blocks = torch.tensor(np.frombuffer(state, np.int32)).long()
    rows = torch.arange(LAYER_ROWS.start, LAYER_ROWS.stop)
    return blocks[rows // ROWS_PER_BLOCK], torch.arange(SHARDS)[:, None], rows % ROWS_PER_BLOCK


def assert_agrees(rig, step, *, tolerance, all_short=False, repeats_a_token=False):
    num_tokens = sum(len(item.tokens) for item in step)
    projected = torch.randn(num_tokens + 3, WIDTH + 2 * VALUE_HEADS).to(DTYPE)
    if repeats_a_token:
        projected[:] = projected[0]
        projected[:, WIDTH : WIDTH + VALUE_HEADS] = 5  # Each token then overwrites nearly all that its key holds.
    projected[num_tokens:] = torch.nan
    outputs, pool = rig.run(step, projected, all_short=all_short)
    for state in (state for item in step for state in item.states_out):
        pool[places(state)] = merged(pool[places(state)])
    for actual, expected in zip((outputs, pool), rig.expect(step, projected), strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        errors = (actual - expected).nan_to_num().flatten(1).norm(dim=1)
        assert (errors <= tolerance * expected.nan_to_num().flatten(1).norm(dim=1)).all()


def test_decodes_drafts_and_short_chunks():
    rig = Rig()
    step = [
        *(rig.item(1, pending=pending) for pending in range(MAX_PENDING + 1)),
        rig.item(1, has_state=False),
        rig.item(1, in_place=False),
        rig.item(5, drafts=4),
        rig.item(2, drafts=1, in_place=False),
        rig.item(11, pending=3),
        rig.item(2, has_state=False),
    ]
    assert_agrees(rig, step, tolerance=4e-3, all_short=True)


def test_long_chunks_beside_short_ones():
    rig = Rig()
    step = [
        rig.item(1),
        rig.item(11, drafts=10),
        rig.item(150, pending=3),
        rig.item(8),
        rig.item(64, has_state=False),
        rig.item(65, in_place=False),
        *(rig.item(9) for _ in range(8)),
    ]
    assert_agrees(rig, step, tolerance=2e-2)


def test_a_chunk_of_equal_tokens():
    """Equal keys make the tile's triangular system as ill-conditioned as it can be, and rounding errors all add up."""
    rig = Rig()
    assert_agrees(rig, [rig.item(130)], tolerance=5e-2, repeats_a_token=True)
