"""Paged attention with FlashInfer: planned on the host once a step, then run for each layer."""

import flashinfer
import torch

from pdengine.backends.cuda.inputs import Inputs
from pdengine.model.config import ModelConfig
from pdengine.model.decoder import Tensor

HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20


def make_workspace(config: ModelConfig, max_items: int) -> Tensor:
    """Scratch that every `Attention` shares, since they all run on one stream."""
    # Split decoding keeps FP32 partial outputs for a tile of 16 rows, for each head of each sequence.
    partial_bytes = max_items * config.num_heads * 16 * (config.head_dim + 1) * 4
    return torch.zeros(_WORKSPACE_BYTES + partial_bytes, dtype=torch.uint8, device="cuda")


class Attention:
    """With `graph_batch`, it serves exactly that many decoding rows, and its `run` can be captured in a graph."""

    def __init__(
        self,
        config: ModelConfig,
        block_size: int,
        dtype: torch.dtype,
        inputs: Inputs,
        workspace: Tensor,
        graph_batch: int = 0,
    ) -> None:
        self._inputs = inputs
        self._shape = (config.num_heads, config.num_kv_heads, config.head_dim, block_size)
        self._dtypes = {"q_data_type": dtype, "kv_data_type": dtype}
        self._num_decodes = self._num_chunks = 0
        fixed = {}
        if graph_batch:
            fixed = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": inputs.device["block_offsets"][: graph_batch + 1],
                "paged_kv_indices_buffer": inputs.device["blocks"],
                "paged_kv_last_page_len_buffer": inputs.device["last_lens"][:graph_batch],
            }
        else:
            kernels = "fa3" if torch.cuda.get_device_capability()[0] == 9 else "fa2"
            self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=kernels)
        self._decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2", **fixed
        )

    def plan(self, num_decodes: int, num_items: int) -> None:
        """For the step just staged. Offsets go in from the host and blocks from the device, so nothing waits."""
        host, blocks = self._inputs.host, self._inputs.device["blocks"]
        offsets, last_lens = host["block_offsets"], host["last_lens"]
        split, end = int(offsets[num_decodes]), int(offsets[num_items])
        self._num_decodes, self._num_chunks = num_decodes, num_items - num_decodes
        if num_decodes:
            table = (offsets[: num_decodes + 1], blocks[:split], last_lens[:num_decodes])
            self._decode.plan(*table, *self._shape, **self._dtypes)
        if self._num_chunks:
            rest = slice(num_decodes, num_items + 1)
            table = (offsets[rest] - split, blocks[split:end], last_lens[num_decodes:num_items])
            self._prefill.plan(
                host["query_offsets"][rest] - num_decodes, *table, *self._shape, causal=True, **self._dtypes
            )

    def run(self, q: Tensor, kv: tuple[Tensor, Tensor]) -> Tensor:
        out, split = q.new_empty(q.shape), self._num_decodes
        if split:
            self._decode.run(q[:split], kv, out=out[:split])
        if self._num_chunks:
            self._prefill.run(q[split:], kv, out=out[split:])
        return out.flatten(1)
