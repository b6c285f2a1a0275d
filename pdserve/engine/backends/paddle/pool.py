"""The KV pool as flat rows, one for each head, layer, k|v and token of a block."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool, Pool
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import PaddleCodes
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import E4M3, LARGEST


class Rows:
    """How attention reaches the pool. Here KV is kept in the type that it is computed in."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self.dtype = rows.dtype

    def store(self, rows: Tensor, kv: Tensor, layer: int) -> None:
        """`kv` is [token, k|v, kv_head, dim], and `rows` is flat and in that order."""
        paddle.scatter_(self._rows, rows, kv.reshape([-1, self._rows.shape[1]]))

    def gather(self, key_rows: Tensor, value_rows: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return paddle.gather(self._rows, key_rows), paddle.gather(self._rows, value_rows)

    def wipe(self, rows: NDArray[np.int64]) -> None:
        paddle.scatter_(self._rows, from_host(rows), paddle.zeros([len(rows), self._rows.shape[1]], self.dtype))


class Fp8Rows(Rows):
    """E4M3 in host memory, divided by each layer's scales. Paddle cannot scatter bytes, so NumPy moves them."""

    def __init__(self, pool: HostPool, head_dim: int, scales: list[tuple[float, float]]) -> None:
        self._rows = pool.array.reshape(-1, head_dim)
        self.dtype = paddle.float32
        self._scales = scales
        # A look-up of two values at a time is many times faster than Paddle's conversion.
        self._pairs = E4M3[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].view(np.uint64)

    def store(self, rows: Tensor, kv: Tensor, layer: int) -> None:
        factors = from_host([1 / scale for scale in self._scales[layer]], "float32").reshape([2, 1, 1])
        codes = PaddleCodes().cast((kv * factors).clip(-LARGEST["fp8"], LARGEST["fp8"]), "fp8")  # Beyond, it is NaN.
        self._rows[rows.numpy()] = codes.numpy().reshape(-1, self._rows.shape[1])

    def gather(self, key_rows: Tensor, value_rows: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        key_scale, value_scale = self._scales[layer]
        return self._widen(key_rows, key_scale), self._widen(value_rows, value_scale)

    def wipe(self, rows: NDArray[np.int64]) -> None:
        self._rows[rows] = 0

    def _widen(self, rows: Tensor, scale: float) -> Tensor:
        codes = self._rows.take(rows.numpy(), axis=0)
        return from_host(self._pairs.take(codes.view(np.uint16)).view(np.float32)).scale_(scale)


def host_rows(pool: HostPool, head_dim: int, fp8_scales: list[tuple[float, float]] | None) -> Rows:
    """No copy: steps write straight into the memory that borrowers map."""
    if fp8_scales:
        return Fp8Rows(pool, head_dim, fp8_scales)
    return Rows(paddle.from_dlpack(pool.array.view(np.float32).reshape(-1, head_dim)))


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
