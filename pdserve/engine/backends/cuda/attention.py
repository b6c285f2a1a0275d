"""A step's attention: our own kernel for its decodes, and FlashInfer for its chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from pdserve.engine.backends.cuda import decode_attention
from pdserve.engine.backends.cuda.gathering import gather
from pdserve.engine.backends.cuda.inputs import Inputs
from pdserve.engine.backends.cuda.kernels import num_sms
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.step import Step, count_decodes, work_of

HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20
# Gathering pays once so many query heads read each key. By whether KV is FP8, whose paged kernel is the slower fa2.
_LEAST_READERS = {False: 1600, True: 400}


@dataclass(frozen=True, slots=True)
class LayerKv:
    keys: Tensor  # [block, kv_head, token, dim], a view of the pool
    values: Tensor
    scales: tuple[float, float] | None  # With these the views are uint8, and hold E4M3.


class Attention:
    """Every layer has the same `queries` and `outputs`, so that one graph can end before `run` and another go on."""

    def __init__(self, config: ModelSpec, block_size: int, dtype: torch.dtype, inputs: Inputs, fp8_kv: bool) -> None:
        # Importing FlashInfer queries the GPU, so it waits until the backend has checked PyTorch and the driver.
        import flashinfer

        self._inputs = inputs
        self._block_size = block_size
        self._dtype = dtype
        self._heads = (config.num_heads, config.num_kv_heads, config.head_dim)
        self._kv_dtype = torch.float8_e4m3fn if fp8_kv else dtype
        size = (2, len(inputs.device["tokens"]), config.num_heads, config.head_dim)
        self.queries, self.outputs = torch.zeros(size, dtype=dtype, device="cuda")
        self._scratch = decode_attention.make_scratch(inputs.max_rows, *self._heads, self.queries.device)
        hopper = torch.cuda.get_device_capability()[0] == 9
        kernels = "fa3" if hopper and not fp8_kv else "fa2"  # fa3 reads FP8 KV only if the queries are FP8 too.
        size_bytes = max(_WORKSPACE_BYTES, _split_bytes(config, self.queries.device) if kernels == "fa2" else 0)
        workspace = torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=kernels)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3") if hopper else None
        self._gathered = workspace.view(dtype)  # fa3 keeps nothing there.
        self._least_readers = _LEAST_READERS[fp8_kv]
        self._parts: Tensor | None = None
        self._attend_chunks: Callable[[LayerKv], None] | None = None

    def warm_up(self, step: Step, kv: LayerKv) -> None:
        """Runs a staged step's chunks in both ways, so that neither compiles while a request waits."""
        items = range(count_decodes(step), len(step))
        self._plan_paged(items)(kv)
        if self._ragged:
            self._plan_gathered(items, max(item.end for item in step))(kv)

    def plan(self, step: Step) -> None:
        """For the step just staged. Offsets go in from the host and blocks from the device, so nothing waits."""
        self.plan_decodes(decodes := count_decodes(step))
        if chunks := step[decodes:]:
            items = range(decodes, len(step))
            (_, keys, pairs, _) = work_of(chunks)
            (heads, kv_heads, dim) = self._heads
            fits = 2 * keys * kv_heads * dim <= len(self._gathered)
            if self._ragged and fits and pairs / keys * heads / kv_heads >= self._least_readers:
                self._attend_chunks = self._plan_gathered(items, max(item.end for item in chunks))
            else:
                self._attend_chunks = self._plan_paged(items)

    def plan_decodes(self, count: int) -> None:
        self._parts = self._inputs.parts(count) if count else None
        self._attend_chunks = None

    def run(self, kv: LayerKv) -> None:
        """With decodes alone it can be captured, for any step of no more decodes."""
        if self._parts is not None:
            blocks = self._inputs.device["blocks"]
            decode_attention.attend(self.queries, kv.keys, blocks, self._parts, self._scratch, self.outputs, kv.scales)
        if self._attend_chunks:
            self._attend_chunks(kv)

    def _plan_paged(self, items: range) -> Callable[[LayerKv], None]:
        (queries, tokens) = self._span("query_offsets", items)
        (offsets, blocks) = self._span("block_offsets", items)
        table = offsets, self._inputs.device["blocks"][blocks], self._inputs.host["last_lens"][items.start : items.stop]
        dtypes = {"q_data_type": self._dtype, "kv_data_type": self._kv_dtype}
        self._paged.plan(queries, *table, *self._heads, self._block_size, causal=True, **dtypes)
        rows = self.queries[tokens]
        outputs = self.outputs[tokens]

        def run(kv: LayerKv) -> None:
            views = kv.keys.view(self._kv_dtype), kv.values.view(self._kv_dtype)
            key_scale, value_scale = kv.scales or (None, None)
            if key_scale and key_scale < 0.5:
                # FlashInfer masks a score by setting it to -50,000 and scales it afterwards, which would let later
                # keys through. So the queries take the scale's power of two, which rounds nothing.
                key_scale, power = math.frexp(key_scale)
                rows.mul_(2.0**power)
            self._paged.run(rows, views, k_scale=key_scale, v_scale=value_scale, out=outputs)

        return run

    def _plan_gathered(self, items: range, longest: int) -> Callable[[LayerKv], None]:
        assert self._ragged
        (queries, tokens) = self._span("query_offsets", items)
        (offsets, keys) = self._span("key_offsets", items)
        self._ragged.plan(queries, offsets, *self._heads, causal=True, q_data_type=self._dtype)
        shape = (2, keys.stop, *self._heads[1:])
        runs = self._gathered[: math.prod(shape)].view(shape)
        device = self._inputs.device
        tables = device["blocks"], device["block_offsets"], device["key_offsets"]
        attend = partial(self._ragged.run, self.queries[tokens], *runs, out=self.outputs[tokens])

        def run(kv: LayerKv) -> None:
            gather(kv.keys, *tables, items, longest, runs, kv.scales)
            attend()

        return run

    def _span(self, name: str, items: range) -> tuple[Tensor, slice]:
        """The items' offsets, counted from the first, and what they cover."""
        offsets = self._inputs.host[name][items.start : items.stop + 1]
        start = int(offsets[0])
        end = int(offsets[-1])
        return offsets - start, slice(start, end)


def _split_bytes(config: ModelSpec, device: torch.device) -> int:
    """fa2 may split the keys over two programs for each processor, and each keeps FP32 sums for 128 rows."""
    return config.num_heads // config.num_kv_heads * 2 * num_sms(device) * 128 * (config.head_dim + 1) * 4
