"""Loads a model onto a GPU, sizes its pool from a memory profile, and runs steps two deep."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvtransfer import Pool
from kvtransfer.cuda import CudaPool
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import GIB, fit_capacity, wanted_model_len
from pdserve.engine.backends.cuda.attention import HEAD_DIMS
from pdserve.engine.backends.cuda.drafter import Drafts
from pdserve.engine.backends.cuda.driver import check_driver
from pdserve.engine.backends.cuda.group import TorchGroup
from pdserve.engine.backends.cuda.ops import TorchTensors
from pdserve.engine.backends.cuda.runner import Runner
from pdserve.engine.backends.dummy_step import dummy_step
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.distributed.host_group import ALONE, HostGroup
from pdserve.engine.distributed.layout import gpu_indices
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.loader import load_decoder
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.step import MAX_DRAFTS, Step, StepOutput

log = logging.getLogger(__name__)

_DEFAULT_STEP_TOKENS = 8192
# The CUDA context, loaded kernels and graphs. A constant, because measuring the device as a whole would count
# whatever a neighbour was allocating at that moment.
_UNTRACKED_BYTES = 1.25 * GIB
_NCCL_BYTES = 1 * GIB  # its kernels and buffers, which are untracked too
_POOL_WAIT_S = 10.0


class CudaBackend(Backend):
    name = "cuda"
    depth = 2

    def __init__(
        self, files: ModelFiles, config: ModelSpec, settings: EngineSettings, ranks: HostGroup = ALONE
    ) -> None:
        check_driver()
        self._ranks = ranks
        self._devices = _choose_devices(settings)
        torch.cuda.set_device(device := self._devices[ranks.rank])
        self.gpus = [f"{device}: {torch.cuda.get_device_name()}"]
        self.dtype = config.dtype if settings.dtype == "auto" else settings.dtype
        if self.dtype == "float32":
            raise UserError("--dtype float32 is not supported on the cuda backend; bfloat16 and float16 are")
        if config.head_dim not in HEAD_DIMS:
            raise UserError(f"head_dim {config.head_dim} is not supported on the cuda backend; {HEAD_DIMS} are")
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)  # Host tensors here are tiny, and spinning workers would take the router's cores.
        self._vocab_size = config.vocab_size
        self._predicts = config.predicts
        self._waiter = ThreadPoolExecutor(1, "step", torch.cuda.set_device, (device,))
        try:
            self._load(files, config, settings, device)
        except (torch.OutOfMemoryError, MemoryError) as error:
            free, total = torch.cuda.mem_get_info()
            raise UserError(
                f"GPU {device} ran out of memory, with {free / GIB:.1f} of {total / GIB:.1f} GiB free. If other "
                "processes use it, lower --gpu-memory-utilization; otherwise the model needs a larger "
                "--tensor-parallel-size"
            ) from error
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("nvcc", "C compiler")):
                raise
            raise UserError(
                "cannot compile the GPU kernels, which needs g++ and the CUDA toolkit's nvcc (on PATH or under "
                f"CUDA_HOME); --backend paddle needs neither. The cause: {str(error).strip()[-600:]}"
            ) from error

    def forward(self, step: Step) -> None:
        if self._group and not self._predicts and any(item.feed >= 0 for item in step):
            self._group.broadcast(self._runner.head.samples)  # Only rank 0 has drawn them.
        self._runner.forward(step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        collect: Callable[[], StepOutput] = (
            (lambda: StepOutput([])) if self._ranks.rank else self._runner.head.sample(edits)
        )
        if self._predicts:
            if self._group:
                self._group.broadcast(self._runner.head.samples)
            collect = partial(_with_drafts, collect, self._runner.draft())
        finished = torch.cuda.Event()  # Its waiter spins, which costs a core and saves the wake-up on every token.
        finished.record()
        return self._waiter.submit(_wait_for, finished, collect)

    def logits(self, step: Step) -> NDArray[np.float32]:
        logits = self._runner.forward(step)
        if self._predicts:  # Its KV depends on the samples.
            self.sample({}).result()
        torch.cuda.current_stream().synchronize()
        return np.empty((0, self._vocab_size), np.float32) if logits is None else logits.float().cpu().numpy()

    def _load(self, files: ModelFiles, config: ModelSpec, settings: EngineSettings, device: int) -> None:
        library = _choose_library(self._devices, announce=self._ranks.rank == 0)
        self._group = TorchGroup(self._ranks, library) if library else None
        tensors = TorchTensors(getattr(torch, self.dtype))
        decoder, self.weights = load_decoder(files, config, settings, tensors, self._group)
        if self._ranks.rank == 0:
            log.info("the weights take %.2f GB", torch.cuda.memory_allocated() / 1e9)
        max_len = wanted_model_len(config, settings)
        step_tokens = settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS
        sizes = settings.block_size, max_len, step_tokens, _most_samples(settings)
        self._runner = Runner(decoder, config, *sizes, settings.fp8_kv)

        block_bytes = (1 if settings.fp8_kv else 2) * math.prod(config.block_shape(settings.block_size))
        sharers = settings.nodes_on_device * self._devices.count(device)
        share = torch.cuda.mem_get_info()[1] * settings.gpu_memory_utilization / sharers
        untracked = _UNTRACKED_BYTES + (_NCCL_BYTES if library == "nccl" else 0)
        # The scheduler has one table of blocks, so every rank takes as many as the poorest can.
        spare_bytes = self._ranks.least(
            int(share - self._profile(settings, block_bytes, max_len, step_tokens) - untracked)
        )
        self.capacity = fit_capacity(config, settings, block_bytes, spare_bytes, step_tokens)
        pool = _allocate_pool(self.capacity.pool_blocks, block_bytes, device)
        self.pool: Pool = pool
        self._runner.use_pool(pool.tensor)
        if not settings.enforce_eager and library != "gloo":
            self._runner.capture_graphs()

    def _profile(self, settings: EngineSettings, block_bytes: int, max_len: int, step_tokens: int) -> int:
        """Runs the largest step on a pool of one block, which also compiles its kernels. Returns the peak memory."""
        self._runner.use_pool(torch.zeros(1, block_bytes, dtype=torch.uint8, device="cuda"))
        self._runner.warm_up_attention()
        items = min(_most_samples(settings), step_tokens)
        lengths = sorted(min(max_len, len(range(index, step_tokens, items))) for index in range(items))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        counts = sorted({min(count, items) for count in (1, 2, 17, 65, 129)})  # Each has kernels of its own.
        for prompts in (lengths, *([1] * count for count in counts)):
            step, edits = dummy_step(prompts, settings.block_size)
            for item in step:
                item.propose = int(self._predicts)
            self.forward(step)
            self.sample(edits).result()
        return int(torch.cuda.max_memory_reserved())


def _most_samples(settings: EngineSettings) -> int:
    speculation = read_speculation(settings.speculative_config)
    return settings.max_num_seqs + (min(MAX_DRAFTS, settings.max_num_seqs * speculation.tokens) if speculation else 0)


def _with_drafts(collect: Callable[[], StepOutput], collect_drafts: Callable[[], Drafts]) -> StepOutput:
    outcome = collect()
    outcome.drafts = collect_drafts()
    return outcome


def _wait_for(finished: torch.cuda.Event, collect: Callable[[], StepOutput]) -> StepOutput:
    finished.synchronize()
    return collect()


def _choose_devices(settings: EngineSettings) -> list[int]:
    if not torch.cuda.is_available():
        raise UserError(f"PyTorch {torch.__version__} cannot use the GPU; `nvidia-smi` may show why")
    count = torch.cuda.device_count()
    devices = gpu_indices(settings)
    wanted = settings.device
    if wanted is None and settings.tensor_parallel_size > count:
        raise UserError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} needs that many GPUs, and {count} can be seen. "
            "For a trial, ranks can share one: repeat its index in --device, as in 0,0"
        )
    if devices is None or max(devices) >= count:
        raise UserError(f"--device takes GPUs' indices from 0 to {count - 1} on the cuda backend, not {wanted!r}")
    for device in devices:
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            raise UserError(f"the cuda backend needs compute capability 8.0 or later; GPU {device} has {capability}")
    return devices


def _choose_library(devices: list[int], *, announce: bool) -> str | None:
    if len(devices) == 1:
        return None
    shared = len(set(devices)) < len(devices)
    if announce and shared:
        log.warning("ranks share a GPU, which NCCL refuses: they reduce over gloo, slowly and without CUDA graphs")
    elif announce:
        log.info("the ranks reduce over NCCL")
    return "gloo" if shared else "nccl"


def _allocate_pool(num_blocks: int, block_bytes: int, device: int) -> CudaPool:
    """A dead node's pool lives on until its borrowers unmap it, so a node that replaces it waits for the room."""
    deadline = time.monotonic() + _POOL_WAIT_S
    while True:
        try:
            return CudaPool(num_blocks, block_bytes, device)
        except MemoryError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
