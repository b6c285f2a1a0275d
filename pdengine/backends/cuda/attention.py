"""A step's paged attention: our own kernel for its decodes, and FlashInfer for its chunks."""

from dataclasses import dataclass

import flashinfer
import torch

from pdengine.backends.cuda import decode_attention
from pdengine.backends.cuda.inputs import Inputs
from pdengine.model.config import ModelConfig
from pdengine.model.decoder import Tensor

HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class LayerKv:
    keys: Tensor  # [block, kv_head, token, dim], a view of the pool
    values: Tensor
    scales: tuple[float, float] | None  # With these the views are uint8, and hold E4M3.


class Attention:
    """Every layer has the same `queries` and `outputs`, so that one graph can end before `run` and another go on."""

    def __init__(self, config: ModelConfig, block_size: int, dtype: torch.dtype, inputs: Inputs, fp8_kv: bool) -> None:
        self._inputs = inputs
        self._shape = (config.num_heads, config.num_kv_heads, config.head_dim, block_size)
        self._dtypes = {"q_data_type": dtype, "kv_data_type": torch.float8_e4m3fn if fp8_kv else dtype}
        size = (2, len(inputs.device["tokens"]), config.num_heads, config.head_dim)
        self.queries, self.outputs = torch.zeros(size, dtype=dtype, device="cuda")
        self._scratch = decode_attention.make_scratch(inputs.max_rows, *self._shape[:3], self.queries.device)
        # fa3 reads FP8 KV only if the queries are FP8 too.
        kernels = "fa3" if torch.cuda.get_device_capability()[0] == 9 and not fp8_kv else "fa2"
        size_bytes = max(_WORKSPACE_BYTES, _split_bytes(config) if kernels == "fa2" else 0)
        workspace = torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=kernels)
        self._parts: Tensor | None = None
        self._chunks: tuple[Tensor, Tensor] | None = None

    def plan(self, num_decodes: int, num_items: int) -> None:
        """For the step just staged. Offsets go in from the host and blocks from the device, so nothing waits."""
        self._parts = self._inputs.parts(num_decodes) if num_decodes else None
        self._chunks = None
        if num_items > num_decodes:
            host, rest = self._inputs.host, slice(num_decodes, num_items + 1)
            queries, offsets = host["query_offsets"][rest], host["block_offsets"][rest]
            start, end, tokens = int(offsets[0]), int(offsets[-1]), slice(num_decodes, int(queries[-1]))
            table = (offsets - start, self._inputs.device["blocks"][start:end], host["last_lens"][rest][:-1])
            self._prefill.plan(queries - num_decodes, *table, *self._shape, causal=True, **self._dtypes)
            self._chunks = self.queries[tokens], self.outputs[tokens]

    def run(self, kv: LayerKv) -> None:
        """With decodes alone it can be captured, for any step of no more decodes."""
        if self._parts is not None:
            blocks = self._inputs.device["blocks"]
            decode_attention.attend(self.queries, kv.keys, blocks, self._parts, self._scratch, self.outputs, kv.scales)
        if self._chunks:
            (queries, outputs), views = self._chunks, (kv.keys, kv.values)
            if kv.scales:
                views = kv.keys.view(torch.float8_e4m3fn), kv.values.view(torch.float8_e4m3fn)
            key_scale, value_scale = kv.scales or (None, None)
            self._prefill.run(queries, views, k_scale=key_scale, v_scale=value_scale, out=outputs)


def _split_bytes(config: ModelConfig) -> int:
    """fa2 may split the keys over two programs for each processor, and each keeps FP32 sums for 128 rows."""
    programs = 2 * int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
    return config.num_heads // config.num_kv_heads * programs * 128 * (config.head_dim + 1) * 4
