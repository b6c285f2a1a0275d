"""Loads a model onto a GPU, sizes its pool from a memory profile, and keeps two steps in flight."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from kvtransfer import Pool
from kvtransfer.cuda import CudaPool
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import GIB, block_layout, fit_capacity, wanted_model_len
from pdserve.engine.backends.cuda.collectives import TorchCollectives
from pdserve.engine.backends.cuda.driver import check_driver
from pdserve.engine.backends.cuda.ops import CudaWeightFactory
from pdserve.engine.backends.cuda.proposer import Drafts
from pdserve.engine.backends.cuda.runner import Runner
from pdserve.engine.backends.limits import check_cuda_limits
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit, LogitsEdits
from pdserve.engine.cache.dummy import DummyBlocks
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.distributed.layout import gpu_indices
from pdserve.engine.models.loader import load_decoder
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.step import MAX_DRAFTS, ScheduledSequence, Scoring, Step, StepOutput

log = logging.getLogger(__name__)

_DEFAULT_STEP_TOKENS = 8192
# PyTorch does not track the memory of the CUDA context, of loaded kernels and of graphs. This is a constant because
# measuring the whole device would count whatever a neighbouring process was allocating at that moment.
_UNTRACKED_BYTES = 1.25 * GIB
_NCCL_BYTES = 1 * GIB  # NCCL's kernels and buffers are untracked too.
_POOL_WAIT_S = 10.0
# Each of these batch sizes has kernels of its own. Above 64 rows, cuBLAS may choose another kernel for the logits at
# every eighth row, and loading one on first use would hold up every stream for 20 ms.
_WARM_UP_BATCH_SIZES = (1, 2, 17, *range(65, 514, 8))


class CudaBackend(Backend):
    name = "cuda"
    depth = 2

    def __init__(self, files: ModelFiles, spec: ModelSpec, settings: EngineSettings, ranks: HostGroup) -> None:
        check_driver()
        self._spec = spec
        self._settings = settings
        self._ranks = ranks
        self._devices = _choose_devices(settings)
        self._device = self._devices[ranks.rank]
        torch.cuda.set_device(self._device)
        self.gpus = [f"{self._device}: {torch.cuda.get_device_name()}"]
        check_cuda_limits(spec, settings)
        self.dtype = spec.dtype if settings.dtype == "auto" else settings.dtype
        self._layout = block_layout(spec, settings)
        self._max_step_tokens = settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)  # Host tensors here are tiny, and spinning workers would take the router's cores.
        self._waiter = ThreadPoolExecutor(
            max_workers=1, thread_name_prefix="step", initializer=torch.cuda.set_device, initargs=(self._device,)
        )
        try:
            self._load(files)
        except (torch.OutOfMemoryError, MemoryError) as error:
            free, total = torch.cuda.mem_get_info()
            raise UserError(
                f"GPU {self._device} ran out of memory, with {free / GIB:.1f} of {total / GIB:.1f} GiB free. If other "
                "processes use it, lower --gpu-memory-utilization; otherwise the model needs a larger "
                "--tensor-parallel-size"
            ) from error
        except RuntimeError as error:
            if "nvcc" not in str(error) and "C compiler" not in str(error):
                raise
            raise UserError(
                "cannot compile the GPU kernels, which needs g++ and the CUDA toolkit's nvcc (on PATH or under "
                f"CUDA_HOME); --backend paddle needs neither. The cause: {str(error).strip()[-600:]}"
            ) from error

    def forward(self, step: Step) -> None:
        # With a proposer, `sample` has shared the previous step's samples already.
        if self._collectives and not self._spec.proposer and any(item.feed >= 0 for item in step):
            self._share_samples()
        self._runner.forward(step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        read_output = self._runner.head.sample(edits) if self._ranks.rank == 0 else None
        read_drafts = None
        if self._spec.proposer:
            self._share_samples()
            read_drafts = self._runner.propose()
        # Waiting for this event spins, which costs a core but saves a wake-up on every token.
        finished = torch.cuda.Event()
        finished.record()
        return self._waiter.submit(_wait_for_output, finished, read_output, read_drafts)

    def logits(self, step: Step) -> NDArray[np.float32]:
        logits = self._runner.forward(step)
        if self._spec.proposer:
            # The proposer's KV depends on the samples, so they are drawn all the same.
            self.sample({}).result()
        torch.cuda.current_stream().synchronize()
        return np.empty((0, self._spec.vocab_size), np.float32) if logits is None else logits.float().cpu().numpy()

    def _share_samples(self) -> None:
        """Only rank 0 samples."""
        if self._collectives:
            self._collectives.broadcast(self._runner.head.samples)

    def _load(self, files: ModelFiles) -> None:
        spec = self._spec
        settings = self._settings
        is_first_rank = self._ranks.rank == 0
        library = _choose_collectives_library(self._devices, announce=is_first_rank)
        self._collectives = TorchCollectives(self._ranks, library) if library else None
        factory = CudaWeightFactory(getattr(torch, self.dtype))
        decoder, self.weights = load_decoder(files, spec, settings, factory, self._collectives)
        if is_first_rank:
            log.info("the weights take %.2f GB", torch.cuda.memory_allocated() / 1e9)
        self._runner = Runner(
            decoder, spec, settings, self._layout, max_tokens=self._max_step_tokens, max_samples=_max_samples(settings)
        )

        block_bytes = self._layout.block_bytes
        processes_on_device = settings.nodes_on_device * self._devices.count(self._device)
        _, total_bytes = torch.cuda.mem_get_info()
        share_bytes = total_bytes * settings.gpu_memory_utilization / processes_on_device
        untracked_bytes = _UNTRACKED_BYTES + (_NCCL_BYTES if library == "nccl" else 0)
        spare_bytes = int(share_bytes - self._profile_peak_bytes(block_bytes) - untracked_bytes)
        self.capacity = fit_capacity(
            spec,
            settings,
            block_bytes=block_bytes,
            # The scheduler has one set of block numbers, so the rank with the least memory sizes the pool.
            spare_bytes=self._ranks.all_reduce_min(spare_bytes),
            max_step_tokens=self._max_step_tokens,
            shape=self._layout.shape,
        )
        pool = _allocate_pool(self.capacity.pool_blocks, block_bytes, self._device)
        self.pool: Pool = pool
        self._runner.use_pool(pool.tensor)
        if not settings.enforce_eager and library != "gloo":
            self._runner.capture_graphs()

    def _profile_peak_bytes(self, block_bytes: int) -> int:
        """Runs the largest media item and step on a pool of one block, and some small ones. That compiles too."""
        self._runner.use_pool(torch.zeros(1, block_bytes, dtype=torch.uint8, device="cuda"))
        self._runner.warm_up_mixers()
        max_sequences = min(_max_samples(self._settings), self._max_step_tokens)
        max_length = wanted_model_len(self._spec, self._settings)
        even_share, remainder = divmod(self._max_step_tokens, max_sequences)
        shares = [even_share] * (max_sequences - remainder) + [even_share + 1] * remainder
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._runner.warm_up_encoder()
        lengths = [min(share, max_length) for share in shares]
        self._run_dummy_step(lengths)
        if vision_token_ids := self._spec.vision_token_ids:
            # One vision token has kernels of its own, and beside the most text it takes the most memory.
            self._run_dummy_step(lengths, first_token=min(vision_token_ids))
        for batch_size in sorted({min(size, max_sequences) for size in _WARM_UP_BATCH_SIZES}):
            self._run_dummy_step([1] * batch_size)
        return int(torch.cuda.max_memory_reserved())

    def _run_dummy_step(self, lengths: list[int], *, first_token: int = 0) -> None:
        """Runs prompts of these lengths, all in block 0, that use every feature of a step."""
        blocks = DummyBlocks(self._layout.shape, block_size=self._settings.block_size, num_blocks=1)
        step = [
            blocks.assign(
                ScheduledSequence(
                    sequence=number,
                    start=0,
                    tokens=[0] * length,
                    blocks=[],
                    sampling=Sampling(logprobs=1),
                    scoring=Scoring(tokens=[0] * (length - 1), top=1) if length > 1 else None,
                    propose=1 if self._spec.proposer else 0,
                )
            )
            for number, length in enumerate(lengths)
        ]
        step[0].tokens[0] = first_token
        empty_edit = LogitsEdit(np.empty(0, ADJUSTMENT))
        self.forward(step)
        self.sample(dict.fromkeys(range(len(step)), empty_edit)).result()


def _max_samples(settings: EngineSettings) -> int:
    speculation = read_speculation(settings.speculative_config)
    max_drafts = min(MAX_DRAFTS, settings.max_num_seqs * speculation.tokens) if speculation else 0
    return settings.max_num_seqs + max_drafts


def _wait_for_output(
    finished: torch.cuda.Event, read_output: Callable[[], StepOutput] | None, read_drafts: Callable[[], Drafts] | None
) -> StepOutput:
    finished.synchronize()
    output = read_output() if read_output else StepOutput(tokens=[])
    if read_drafts:
        output.drafts = read_drafts()
    return output


def _choose_devices(settings: EngineSettings) -> list[int]:
    """Returns each rank's GPU."""
    if not torch.cuda.is_available():
        raise UserError(f"PyTorch {torch.__version__} cannot use the GPU; `nvidia-smi` may show why")
    num_gpus = torch.cuda.device_count()
    devices = gpu_indices(settings)
    if settings.device is None and settings.tensor_parallel_size > num_gpus:
        raise UserError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} needs that many GPUs, and {num_gpus} can be seen. "
            "For a trial, ranks can share one: repeat its index in --device, as in 0,0"
        )
    if devices is None or max(devices) >= num_gpus:
        raise UserError(
            f"--device takes GPUs' indices from 0 to {num_gpus - 1} on the cuda backend, not {settings.device!r}"
        )
    for device in devices:
        capability = torch.cuda.get_device_capability(device)
        if capability < (8, 0):
            raise UserError(f"the cuda backend needs compute capability 8.0 or later; GPU {device} has {capability}")
    return devices


def _choose_collectives_library(devices: list[int], *, announce: bool) -> str | None:
    if len(devices) == 1:
        return None
    ranks_share_a_gpu = len(set(devices)) < len(devices)
    if announce and ranks_share_a_gpu:
        log.warning("ranks share a GPU, which NCCL refuses: they reduce over gloo, slowly and without CUDA graphs")
    elif announce:
        log.info("the ranks reduce over NCCL")
    return "gloo" if ranks_share_a_gpu else "nccl"


def _allocate_pool(num_blocks: int, block_bytes: int, device: int) -> CudaPool:
    """A dead node's pool lives on until its borrowers unmap it, so a node that replaces it waits for the memory."""
    deadline = time.monotonic() + _POOL_WAIT_S
    while True:
        try:
            return CudaPool(num_blocks, block_bytes, device)
        except MemoryError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
