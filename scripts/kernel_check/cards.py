"""Stands in for a GPU. Triton compiles for it and applies its limits as for a real one, and nothing runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

_WARP_SIZE = 32
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Card:
    major: int
    minor: int
    shared_bytes: int  # The most shared memory that one program can have.
    num_sms: int
    examples: str


CARDS = {
    "8.0": Card(major=8, minor=0, shared_bytes=166_912, num_sms=108, examples="A100"),
    "8.6": Card(major=8, minor=6, shared_bytes=101_376, num_sms=72, examples="A10, RTX 30"),
    "8.9": Card(major=8, minor=9, shared_bytes=101_376, num_sms=142, examples="L40S, L4, RTX 40"),
    "9.0": Card(major=9, minor=0, shared_bytes=232_448, num_sms=132, examples="H100, H200"),
    "10.0": Card(major=10, minor=0, shared_bytes=232_448, num_sms=148, examples="B200"),
    "12.0": Card(major=12, minor=0, shared_bytes=101_376, num_sms=170, examples="RTX 50"),
}


@dataclass(frozen=True)
class Launch:
    kernel: str
    digest: str  # Triton's hash of the kernel's source, specialization and options.
    shared_bytes: int


class _Driver:
    """The part of Triton's driver that a launch uses. Triton itself refuses too much shared or tensor memory."""

    def __init__(self, card: Card, launches: set[Launch]) -> None:
        self._card = card
        self._launches = launches
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 10 * self._card.major + self._card.minor, _WARP_SIZE)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self._card.shared_bytes}

    def load_binary(self, name: str, binary: bytes, shared_bytes: int, device: int) -> tuple[str, str, int, int, int]:
        """Returns the module, the function, its registers, its spills and the most threads that it can have."""
        return name, name, 0, 0, _MAX_THREADS

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(*arguments: object) -> None:
            if metadata.launch_pdl and self._card.major < 9:
                raise RuntimeError(f"{metadata.name} asks for a dependent launch, which needs capability 9.0")
            self._launches.add(Launch(kernel_name(source.fn), metadata.hash, metadata.shared))

        return launch


def kernel_name(kernel: Any) -> str:
    return f"{kernel.module}.{kernel.__name__}"


@contextmanager
def pretend(card: Card) -> Iterator[set[Launch]]:
    """Yields the launches that were accepted. Use it once in a process: the backend and Triton remember the card."""
    launches: set[Launch] = set()
    triton.runtime.driver.set_active(_Driver(card, launches))
    properties = SimpleNamespace(
        major=card.major,
        minor=card.minor,
        shared_memory_per_block_optin=card.shared_bytes,
        multi_processor_count=card.num_sms,
    )
    with patch("torch.cuda.get_device_properties", return_value=properties):
        yield launches
