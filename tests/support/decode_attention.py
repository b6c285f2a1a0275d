"""Runs the cuda backend's decode attention on a pool that a test has made."""

import numpy as np

from pdserve.common.arithmetic import ceil_div


def table_offsets(lengths, block_size):
    """Returns where each sequence's table begins if the tables lie end to end, and where the last one ends."""
    return np.cumsum([0, *(ceil_div(length, block_size) for length in lengths)])


def prepare_attention(queries, keys, block_tables, lengths, scales=None):
    """Returns a function that runs the attention and returns its output. All of its runs share one scratch."""
    import torch

    from pdserve.engine.backends.cuda import decode_attention

    num_decodes, num_heads, head_dim = queries.shape
    _, num_kv_heads, block_size, _ = keys.shape
    planned = decode_attention.plan_kv_splits(np.array(lengths), table_offsets(lengths, block_size), num_kv_heads)
    splits = np.zeros((decode_attention.max_kv_splits(num_decodes, num_kv_heads), planned.shape[1]), np.int32)
    splits[: len(planned)] = planned
    scratch = decode_attention.make_scratch(
        max_decodes=num_decodes,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        device=queries.device,
    )

    def run():
        out = torch.full_like(queries, np.nan)
        decode_attention.attend(
            queries,
            keys=keys,
            block_tables=block_tables,
            kv_splits=torch.from_numpy(splits.ravel()).to(queries.device),
            num_splits=len(splits),
            scratch=scratch,
            out=out,
            scales=scales,
        )
        return out

    return run
