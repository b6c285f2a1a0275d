"""The KV pool as a Paddle tensor of flat rows, one for each head, layer, k|v and token of a block."""

from collections.abc import Sequence

import numpy as np

from kvtransfer import HostPool, Pool
from pdengine.backends.paddle.library import paddle
from pdengine.model.decoder import Tensor


def host_rows(pool: HostPool, head_dim: int) -> Tensor:
    """No copy: steps write straight into the memory that borrowers map."""
    return paddle.from_dlpack(pool.array.view(np.float32).reshape(-1, head_dim))


class DevicePool(Pool):
    """A pool on one of Paddle's accelerators. Its blocks reach other nodes through host memory and TCP."""

    def __init__(self, num_blocks: int, block_rows: int, head_dim: int, dtype: str) -> None:
        self.rows = paddle.zeros([num_blocks * block_rows, head_dim], dtype)
        self._block_rows = block_rows
        self._numpy_dtype = self.rows[:1].numpy().dtype  # uint16 for bfloat16, which Paddle reads back as such
        self.num_blocks = num_blocks
        self.block_bytes = block_rows * head_dim * self._numpy_dtype.itemsize

    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        rows = paddle.gather(self.rows, self._rows_of(blocks)).numpy()
        np.frombuffer(out, self._numpy_dtype)[:] = rows.reshape(-1)

    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        rows = np.frombuffer(data, self._numpy_dtype).reshape(-1, self.rows.shape[1])
        paddle.scatter_(self.rows, self._rows_of(blocks), paddle.to_tensor(rows, place=self.rows.place))

    def _rows_of(self, blocks: Sequence[int]) -> Tensor:
        rows = np.asarray(blocks, np.int64)[:, None] * self._block_rows + np.arange(self._block_rows)
        return paddle.to_tensor(rows.reshape(-1), place=self.rows.place)
