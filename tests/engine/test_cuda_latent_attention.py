"""The cuda kernel for latent attention agrees with plain FP32 at the published sizes, in each of its forms."""

from dataclasses import replace

import pytest

from benchmarks.shapes import SHAPES
from pdserve.engine.cache.groups import BlockLayout, CacheGroup
from pdserve.engine.layers.latent_attention import INNER_NORM_EPS, KV_UP, LATENT_NORM, Projections
from pdserve.engine.layers.layer import Layer
from pdserve.engine.models.config import read_config
from pdserve.engine.models.shard import Shard
from pdserve.engine.step import ScheduledSequence

pytestmark = pytest.mark.gpu

LITE = read_config(SHAPES["deepseek-v2-lite"]).layers[0].mixer
MIXERS = {
    "lite": LITE,
    "glm": replace(LITE, total_heads=20, nope_dim=192, value_dim=256),
    "v3": replace(LITE, total_heads=128),
    "odd": replace(LITE, total_heads=3, latent_dim=32, rope_dim=16, nope_dim=48, value_dim=80),
}
BLOCK_SIZE = 16
MAX_TOKENS = 192
MAX_LENGTH = 640
NUM_SEQUENCES = 6
NUM_BLOCKS = NUM_SEQUENCES * MAX_LENGTH // BLOCK_SIZE
LAYER = 1
FP8_SCALE = 3.0


class Rig:
    """Runs the second of two layers, on a pool that holds NaN. A pass has room for only `MAX_TOKENS` keys."""

    def __init__(self, monkeypatch, mixer, *, fp8=False, dtype="bfloat16"):
        import torch

        from pdserve.engine.backends.cuda.inputs import Inputs
        from pdserve.engine.backends.cuda.latent_attention import expanded
        from pdserve.engine.backends.cuda.latent_attention.kernel import LatentAttentionKernel
        from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext

        monkeypatch.setattr(expanded, "_BUFFER_BYTES", 0)
        torch.manual_seed(0)
        self._torch = torch
        self._mixer = mixer
        self._fp8 = fp8
        self._dtype = getattr(torch, dtype)
        self._gain = 1 + 0.2 * self._draw(mixer.latent_dim)
        kv_up_rows = mixer.total_heads * (mixer.nope_dim + mixer.value_dim)
        self._kv_up = self._draw(kv_up_rows, mixer.latent_dim) * mixer.latent_dim**-0.5
        self._projected = self._draw(NUM_SEQUENCES, MAX_LENGTH, mixer.total_heads * mixer.key_dim + mixer.cached_dim)

        layout = BlockLayout([CacheGroup((0, 1), mixer.cache(Shard()))], block_size=BLOCK_SIZE, value_bytes=2 - fp8)
        self.inputs = Inputs(
            max_tokens=MAX_TOKENS, max_samples=32, max_blocks=NUM_BLOCKS, block_size=BLOCK_SIZE, vocab_size=1
        )
        context = CudaKernelContext(
            shard=Shard(),
            layout=layout,
            block_size=BLOCK_SIZE,
            max_model_len=MAX_LENGTH,
            norm_eps=1.0,
            fp8_kv=fp8,
            dtype=self._dtype,
            inputs=self.inputs,
        )
        weights = {LATENT_NORM.name: self._gain, KV_UP.name: self._kv_up.clone(), "kv_scales": (FP8_SCALE, 7.0)}
        self.kernel = LatentAttentionKernel(mixer, [Layer(index=LAYER, spec=None, weights=weights)], context)
        self.inputs.buffer.allocate()
        self.pool = torch.full((NUM_BLOCKS, 1, 2, layout.block_bytes // 2), 0xFF, dtype=torch.uint8, device="cuda")
        self.kernel.use_pool(self.pool)
        self.tables = torch.randperm(NUM_BLOCKS).view(NUM_SEQUENCES, -1).tolist()

    def run(self, *spans, padded_rows=0):
        """Each span is a sequence, a start and an end. Returns each span's error. With padding, all are decodes."""
        step = [
            ScheduledSequence(number, start, [0] * (end - start), self.tables[number]) for number, start, end in spans
        ]
        self.batch = self.inputs.stage(step, padded_rows=padded_rows, as_decodes=padded_rows > 0)
        self.kernel.plan(self.batch)
        self.inputs.buffer.upload()
        return self.run_planned(spans, padded_rows=padded_rows)

    def run_planned(self, spans, *, padded_rows=0):
        torch = self._torch
        rows = torch.cat([self._projected[number, start:end] for number, start, end in spans])
        padding = self._draw(max(0, padded_rows - len(rows)), rows.shape[1])
        projections = Projections(*torch.cat([rows, padding]).tensor_split([-self._mixer.cached_dim], 1))
        outputs = self.kernel.run(LAYER, self.kernel.store(LAYER, projections))
        found = outputs[: len(rows)].float().split([end - start for _, start, end in spans])
        outputs.fill_(float("nan"))
        pairs = zip(found, [self._expected(*span) for span in spans], strict=True)
        return [float(((each - wanted).norm(dim=1) / wanted.norm(dim=1)).max()) for each, wanted in pairs]

    def _draw(self, *shape):
        return self._torch.randn(shape, device="cuda").to(self._dtype)

    def _expected(self, number, start, end):
        torch = self._torch
        mixer = self._mixer
        q, latents, k_rope = self._projected[number, :end].float().tensor_split([-mixer.cached_dim, -mixer.rope_dim], 1)
        q_rope, q_nope = q.unflatten(1, (mixer.total_heads, -1)).tensor_split([mixer.rope_dim], 2)
        latents = latents * (latents.square().mean(1, keepdim=True) + INNER_NORM_EPS).rsqrt()
        cos, sin = torch.from_numpy(mixer.rope.table(mixer.rope_dim, end)).cuda()[:, :, None].unbind(1)

        def rotate(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        def as_cached(x):
            return (x / FP8_SCALE).to(torch.float8_e4m3fn).float() * FP8_SCALE if self._fp8 else x

        expanded = (as_cached(latents) * self._gain @ self._kv_up.float().T).unflatten(1, (mixer.total_heads, -1))
        k_nope, values = expanded.tensor_split([mixer.nope_dim], 2)
        scores = torch.einsum("qhd,khd->hqk", q_nope[start:], k_nope)
        scores += torch.einsum("qhd,kd->hqk", rotate(q_rope)[start:], as_cached(rotate(k_rope[:, None]))[:, 0])
        is_future = torch.ones(end, end, dtype=torch.bool, device="cuda").triu(1)[start:]
        weights = (scores * mixer.softmax_scale).masked_fill(is_future, float("-inf")).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def assert_small(errors):
    assert all(error < 0.02 for error in errors), errors


@pytest.mark.parametrize(("name", "fp8"), [*((name, False) for name in MIXERS), ("lite", True), ("v3", True)])
def test_every_form_agrees_with_fp32(monkeypatch, name, fp8):
    check_every_form(Rig(monkeypatch, MIXERS[name], fp8=fp8))


def test_a_card_with_little_shared_memory_and_no_fa3_agrees_too_in_float16(monkeypatch):
    from pdserve.engine.backends.cuda import kernels
    from pdserve.engine.backends.cuda.latent_attention import absorbed, expanded

    monkeypatch.setattr(kernels, "shared_memory_bytes", lambda device: 101_376)
    monkeypatch.setattr(absorbed, "_is_hopper", lambda device: False)
    monkeypatch.setattr(expanded, "_FA3_WRAPPERS", 0)
    check_every_form(Rig(monkeypatch, MIXERS["glm"], dtype="float16"))


def check_every_form(rig):
    assert_small(rig.run((1, 0, 1), (0, 0, 130), (2, 0, 17), (3, 0, 44)))  # These chunks share a pass.
    assert_small(rig.run((0, 130, 300)))
    assert_small(rig.run((0, 300, 470), (3, 44, 66)))  # The first takes three passes.
    # The chunk of sequence 0 is absorbed, between two that are expanded.
    assert_small(rig.run((1, 1, 2), (3, 66, 67), (2, 17, 90), (0, 470, 491), (4, 0, 64)))
    assert_small(rig.run((4, 64, 65), (3, 67, 68), (0, 491, 495), (2, 90, 103), padded_rows=32))
    assert_small(rig.run((0, 495, 496), padded_rows=1))


def test_passes_that_flashinfer_has_no_wrapper_for_take_our_own_kernel(monkeypatch):
    from pdserve.engine.backends.cuda.latent_attention import expanded

    monkeypatch.setattr(expanded, "_FA3_WRAPPERS", 1)
    rig = Rig(monkeypatch, LITE)
    for start in (0, 150):
        assert_small(rig.run((0, start, start + 150)))
    assert_small(rig.run((1, 0, 20), (2, 0, 70), (0, 300, 400)))


def test_a_bad_context_spoils_only_its_own_sequence(monkeypatch):
    rig = Rig(monkeypatch, LITE)
    rig.run((0, 0, 20), (1, 0, 20), (2, 0, 20))
    rig.pool[rig.tables[1][0]] = 0xFF
    for start, end in ((20, 21), (21, 40)):
        before, bad, after = rig.run((0, start, end), (1, start, end), (2, start, end))
        assert_small([before, after])
        assert bad != bad


def test_drafts_attend_beyond_the_lengths_that_were_planned(monkeypatch):
    import torch

    rig = Rig(monkeypatch, LITE)
    rig.run((0, 0, 127), (1, 0, 30))
    rig.kernel.plan_drafts(rig.batch.table_offsets, min_lengths=[127, 29])
    for positions in ([127, 30], [128, 31], [129, 32]):
        slots = [rig.inputs.slot(table, position) for table, position in zip(rig.tables, positions, strict=False)]
        rig.inputs.slots.device[:2] = torch.tensor(slots)
        rig.inputs.positions.device[:2] = torch.tensor(positions)
        rig.kernel.set_draft_positions(rig.inputs.positions.device[:2])
        assert_small(rig.run_planned([(number, position, position + 1) for number, position in enumerate(positions)]))
