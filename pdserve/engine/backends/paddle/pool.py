"""The KV pool on the paddle backend, and the views through which attention reads and writes it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool, Pool
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import PaddleCodes
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import E4M3, LARGEST

KVScales = tuple[float, float]  # What a layer's keys and values are divided by, if the pool is FP8.


class DevicePool(Pool):
    """A pool on one of Paddle's accelerators. Its blocks reach other nodes through host memory and TCP."""

    def __init__(self, num_blocks: int, values_per_block: int, dtype: str) -> None:
        self.blocks = paddle.zeros([num_blocks, values_per_block], dtype)
        # For bfloat16 this is uint16, which Paddle reads back as bfloat16.
        self._numpy_dtype = self.blocks[:1].numpy().dtype
        self.num_blocks = num_blocks
        self.block_bytes = values_per_block * self._numpy_dtype.itemsize

    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        values = paddle.gather(self.blocks, self._to_device(np.asarray(blocks, np.int64))).numpy()
        np.frombuffer(out, self._numpy_dtype)[:] = values.reshape(-1)

    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        values = np.frombuffer(data, self._numpy_dtype).reshape(-1, self.blocks.shape[1])
        paddle.scatter_(self.blocks, self._to_device(np.asarray(blocks, np.int64)), self._to_device(values))

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        return paddle.to_tensor(array, place=self.blocks.place)


class KVRows(Protocol):
    """The pool as a matrix whose rows are keys and values."""

    dtype: Any  # The type of what `store` takes and `gather` returns.

    def store(self, rows: Tensor, kv: Tensor, scales: Sequence[float]) -> None:
        """`kv` is [token, k|v, kv_head, dim], with a scale for each of k and v. A latent has one of those two.

        `rows` is flat, and in the same order.
        """

    def gather(self, rows: Tensor, scale: float) -> Tensor: ...

    def wipe(self, rows: NDArray[np.int64]) -> None: ...


def view_as_rows(pool: HostPool | DevicePool, *, width: int, fp8: bool) -> KVRows:
    """Nothing is copied, so steps write straight into the memory that borrowers read."""
    if isinstance(pool, DevicePool):
        return _PlainRows(pool.blocks.reshape([-1, width]))
    if fp8:
        return _Fp8Rows(pool.array.reshape(-1, width))
    return _PlainRows(paddle.from_dlpack(pool.array.view(np.float32).reshape(-1, width)))


class _PlainRows:
    """Keeps KV in the type that it is computed in."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self._width = matrix.shape[1]
        self.dtype = matrix.dtype

    def store(self, rows: Tensor, kv: Tensor, scales: Sequence[float]) -> None:
        paddle.scatter_(self._matrix, rows, kv.reshape([-1, self._width]))

    def gather(self, rows: Tensor, scale: float) -> Tensor:
        return paddle.gather(self._matrix, rows)

    def wipe(self, rows: NDArray[np.int64]) -> None:
        paddle.scatter_(self._matrix, from_host(rows), paddle.zeros([len(rows), self._width], self.dtype))


class _Fp8Rows:
    """Keeps KV as E4M3 in host memory. Paddle cannot scatter bytes, so NumPy moves them."""

    def __init__(self, matrix: NDArray[np.uint8]) -> None:
        self._matrix = matrix
        self.dtype = paddle.float32
        # This maps two codes to their two FP32 values. Looking pairs up is many times faster than Paddle's conversion.
        all_pairs_of_codes = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
        self._values_of_pairs = E4M3[all_pairs_of_codes].view(np.uint64)

    def store(self, rows: Tensor, kv: Tensor, scales: Sequence[float]) -> None:
        factors = from_host([1 / scale for scale in scales], "float32").reshape([-1, 1, 1])
        # The cast would turn a value beyond E4M3's range into NaN.
        clipped = (kv * factors).clip(-LARGEST["fp8"], LARGEST["fp8"])
        codes = PaddleCodes().cast(clipped, "fp8")
        self._matrix[rows.numpy()] = codes.numpy().reshape(-1, self._matrix.shape[1])

    def gather(self, rows: Tensor, scale: float) -> Tensor:
        codes = self._matrix.take(rows.numpy(), axis=0)
        values = self._values_of_pairs.take(codes.view(np.uint16)).view(np.float32)
        return from_host(values).scale_(scale)

    def wipe(self, rows: NDArray[np.int64]) -> None:
        self._matrix[rows] = 0
