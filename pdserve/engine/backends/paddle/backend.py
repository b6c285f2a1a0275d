"""Loads a model into Paddle, sizes its pool and runs steps."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import GIB, fit_capacity, host_pool, wanted_model_len
from pdserve.engine.backends.choice import check_paddle_settings
from pdserve.engine.backends.paddle.drafter import Drafter, EveryRowOps, take_rows
from pdserve.engine.backends.paddle.group import PaddleGroup
from pdserve.engine.backends.paddle.library import paddle, use_cores
from pdserve.engine.backends.paddle.ops import PaddleOps, PaddleTensors, apply_linear
from pdserve.engine.backends.paddle.pool import DevicePool, Rows, host_rows
from pdserve.engine.backends.step_output import LogitsEdits, finish_step
from pdserve.engine.distributed.host_group import ALONE, HostGroup
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.models.loader import load_decoder
from pdserve.engine.step import Step, StepOutput, count_samples, sampled_rows

_DEFAULT_STEP_TOKENS = 512
_LOGIT_ROWS = 128  # whose logits exist at a time
_CPU_POOL_BYTES = 4 * GIB  # more than a CPU's batches use; its pages are committed only when written
_DEVICE_WORKSPACE_BYTES = 2 * GIB


class PaddleBackend(Backend):
    name = "paddle"
    depth = 1  # Sampling ends on the host, so there is nothing for a second step to overlap.

    def __init__(
        self, files: ModelFiles, config: ModelSpec, settings: EngineSettings, ranks: HostGroup = ALONE
    ) -> None:
        self._config = config
        self._settings = settings
        self._ranks = ranks
        self._sharers = settings.nodes_on_device * ranks.size  # processes that divide the device
        if ranks.size > 1 and (settings.device or paddle.get_device()) != "cpu":
            raise UserError(
                "--tensor-parallel-size above 1 needs --backend cuda, or --device cpu on the paddle backend"
            )
        self._device = _choose_device(settings.device)
        on_cpu = self._device == "cpu"
        check_paddle_settings(settings, on_cpu=on_cpu)
        self.gpus = [] if on_cpu else [self._device]
        self.dtype = settings.dtype if settings.dtype != "auto" else "float32" if on_cpu else config.dtype
        self._prepare_thread()
        group = PaddleGroup(ranks) if ranks.size > 1 else None
        self._decoder, self.weights = load_decoder(files, config, settings, PaddleTensors(self.dtype), group)

        block_values = math.prod(config.block_shape(settings.block_size))
        block_bytes = block_values * (1 if settings.fp8_kv else 4 if self.dtype == "float32" else 2)
        spare_bytes = 0 if settings.num_gpu_blocks_override else ranks.least(int(self._spare_bytes(block_bytes)))
        step_tokens = settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS
        self.capacity = fit_capacity(config, settings, block_bytes, spare_bytes, step_tokens)
        self._rope = config.rope.table(config.head_dim, self.capacity.max_model_len)
        self.pool: Pool
        if on_cpu:
            self.pool = host_pool(self.capacity, block_bytes)
            scales = self._decoder.kv_scales if settings.fp8_kv else None
            self._rows = host_rows(self.pool, config.head_dim, scales)
        else:
            block_rows = block_values // config.head_dim
            self.pool = DevicePool(self.capacity.pool_blocks, block_rows, config.head_dim, self.dtype)
            self._rows = Rows(self.pool.rows)
        self._drafter = Drafter(self._decoder, self._make_ops, self._project, settings.block_size)
        # Steps run beside the engine's loop, which goes on serving loans meanwhile.
        self._worker = ThreadPoolExecutor(1, "step", self._prepare_thread)

    def forward(self, step: Step) -> None:
        self._unsampled = step, self._worker.submit(self._run, step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        return self._worker.submit(self._finish, *self._unsampled, edits)

    def logits(self, step: Step) -> NDArray[np.float32]:
        ops, hidden = self._run(step)
        rows = list(self._project(self._sampled(step, hidden)))
        if self._config.predicts:  # Its KV depends on the samples.
            self._draft(step, ops, hidden, finish_step(step, iter(rows), {}))
        return np.array(rows, np.float32).reshape(-1, self._config.vocab_size)

    def _make_ops(self, step: Step) -> PaddleOps:
        kind = EveryRowOps if self._config.predicts else PaddleOps
        return kind(step, self._config, self._rope, self._rows, self._settings.block_size)

    def _run(self, step: Step) -> tuple[PaddleOps, Tensor | None]:
        ops = self._make_ops(step)
        needed = self._config.predicts or any(item.sampling or item.scoring for item in step)
        hidden = self._decoder.forward(ops, sample=needed)
        if hidden is None and self.gpus:
            paddle.device.synchronize()  # The step counts as finished on return.
        return ops, hidden

    def _finish(self, step: Step, run: Future[tuple[PaddleOps, Tensor | None]], edits: LogitsEdits) -> StepOutput:
        ops, hidden = run.result()
        rows = self._project(self._sampled(step, hidden))
        outcome = StepOutput([])
        if self._config.shard.rank:  # It has its part in every projection, but only rank 0 draws.
            deque(rows, 0)
        else:
            outcome = finish_step(step, rows, edits)
        if self._config.predicts:
            self._draft(step, ops, hidden, outcome)
        return outcome

    def _sampled(self, step: Step, hidden: Tensor | None) -> Tensor | None:
        if not self._config.predicts:
            return hidden
        return take_rows(hidden, rows) if (rows := sampled_rows(step)) else None

    def _draft(self, step: Step, ops: PaddleOps, hidden: Tensor, outcome: StepOutput) -> None:
        samples = outcome.tokens
        if self._ranks.size > 1 and (count := count_samples(step)):  # FP32 holds any token's id exactly.
            samples = self._ranks.all_reduce(np.array(samples or [0] * count, np.float32)).astype(int).tolist()
        outcome.drafts = self._drafter.follow(step, ops, hidden, samples)
        if self.gpus:
            paddle.device.synchronize()

    def _project(self, hidden: Tensor | None) -> Iterator[NDArray[np.float32]]:
        if hidden is not None:
            for first in range(0, hidden.shape[0], _LOGIT_ROWS):
                rows = hidden[first : first + _LOGIT_ROWS]
                yield from self._decoder.logits(rows, apply_linear).astype("float32").numpy()

    def _prepare_thread(self) -> None:
        paddle.set_device(self._device)
        paddle.set_grad_enabled(False)
        use_cores(self._sharers)

    def _spare_bytes(self, block_bytes: int) -> float:
        settings = self._settings
        if self._device == "cpu":
            one_sequence = (wanted_model_len(self._config, settings) // settings.block_size + 8) * block_bytes
            wanted = max(_CPU_POOL_BYTES // self._config.shard.size, one_sequence)
            return min(wanted, available_memory_bytes() / 2 / self._sharers)
        try:
            total = int(paddle.device.get_device_properties(self._device).total_memory)
            used = int(paddle.device.max_memory_reserved(self._device))
        except (AttributeError, ValueError, RuntimeError) as error:
            raise UserError(f"Paddle cannot tell {self._device}'s memory; give --num-gpu-blocks-override") from error
        return total * settings.gpu_memory_utilization / self._sharers - used - _DEVICE_WORKSPACE_BYTES


def _choose_device(wanted: str | None) -> str:
    if wanted:
        kind = paddle.get_device().partition(":")[0]
        if wanted.isdigit() and kind == "cpu":
            raise UserError(f"--device {wanted} names a GPU, but the installed Paddle finds none")
        try:
            paddle.set_device(f"{kind}:{wanted}" if wanted.isdigit() else wanted)
        except ValueError as error:
            raise UserError(f"the installed Paddle cannot use --device {wanted}: {error}") from error
    return str(paddle.get_device())
