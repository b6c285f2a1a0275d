"""Loads a model into Paddle, sizes its pool and runs steps."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvtransfer import Pool
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import (
    GIB,
    block_layout,
    encoder_cache_tokens,
    fit_capacity,
    host_pool,
    wanted_model_len,
)
from pdserve.engine.backends.limits import check_paddle_limits
from pdserve.engine.backends.media_embeddings import MediaEmbeddings
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel, MixerKernels
from pdserve.engine.backends.modalities import find_modalities
from pdserve.engine.backends.paddle.collectives import PaddleCollectives
from pdserve.engine.backends.paddle.encoder_ops import PaddleEncoderOps
from pdserve.engine.backends.paddle.library import paddle, use_cores
from pdserve.engine.backends.paddle.ops import PaddleOps, PaddleWeightFactory, apply_linear, take_rows
from pdserve.engine.backends.paddle.pool import DevicePool
from pdserve.engine.backends.paddle.proposer import PaddleProposer
from pdserve.engine.backends.step_output import LogitsEdits, finish_step
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.loader import load_decoder
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.step import Step, StepOutput, count_samples, sampled_rows

_DEFAULT_STEP_TOKENS = 512
_MAX_LOGIT_ROWS = 128  # Logits are computed for this many rows at a time, which bounds their memory.
_CPU_POOL_BYTES = 4 * GIB  # This is more than a CPU's batches use, and its pages are committed only when written.
_DEVICE_WORKSPACE_BYTES = 2 * GIB


@dataclass(frozen=True, slots=True)
class _ForwardPass:
    step: Step
    ops: PaddleOps
    sampled_hidden: Tensor | None  # The hidden states of `sampled_rows(step)`, if there are any.
    all_hidden: Tensor | None  # Those of every token, if a proposer needs them.


class PaddleBackend(Backend):
    name = "paddle"
    depth = 1  # Sampling ends on the host, so there is nothing for a second step to overlap.

    def __init__(self, files: ModelFiles, spec: ModelSpec, settings: EngineSettings, ranks: HostGroup) -> None:
        self._spec = spec
        self._settings = settings
        self._ranks = ranks
        self._processes_on_device = settings.nodes_on_device * ranks.size
        if ranks.size > 1 and (settings.device or paddle.get_device()) != "cpu":
            raise UserError(
                "--tensor-parallel-size above 1 needs --backend cuda, or --device cpu on the paddle backend"
            )
        self._device = _choose_device(settings.device)
        self._on_cpu = self._device == "cpu"
        check_paddle_limits(spec, settings, on_cpu=self._on_cpu)
        self.gpus = [] if self._on_cpu else [self._device]
        default_dtype = "float32" if self._on_cpu else spec.dtype
        self.dtype = default_dtype if settings.dtype == "auto" else settings.dtype
        self._prepare_thread()

        collectives = PaddleCollectives(ranks) if ranks.size > 1 else None
        self._decoder, self.weights = load_decoder(files, spec, settings, PaddleWeightFactory(self.dtype), collectives)
        self._encoder_ops = PaddleEncoderOps(self.dtype)
        self._media = None
        if encoder := self._decoder.encoder:
            self._media = MediaEmbeddings(
                encoder,
                self._encoder_ops,
                num_slots=encoder_cache_tokens(spec, settings),
                hidden_size=spec.hidden_size,
            )
        self._allocate_pool()
        context = KernelContext(
            shard=spec.shard,
            layout=self._layout,
            block_size=settings.block_size,
            max_model_len=self.capacity.max_model_len,
            norm_eps=spec.norm_eps,
            fp8_kv=settings.fp8_kv,
        )
        self._kernels = MixerKernels[MixerKernel](self.name, self._decoder.running_layers, context)
        self._kernels.use_pool(self.pool)
        self._proposer = None
        if mtp := self._decoder.proposer:
            self._proposer = PaddleProposer(
                mtp, embedding=self._decoder.embedding, plan=self._plan, project=self._project
            )
        # Steps run beside the engine's loop, which goes on serving loans meanwhile.
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="step", initializer=self._prepare_thread)

    def forward(self, step: Step) -> None:
        self._unsampled = self._worker.submit(self._run, step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        return self._worker.submit(self._finish, self._unsampled, edits)

    def logits(self, step: Step) -> NDArray[np.float32]:
        forward_pass = self._run(step)
        rows = list(self._project(forward_pass.sampled_hidden))
        if self._proposer:
            # The proposer's KV depends on the samples, so they are drawn all the same.
            self._propose(self._proposer, forward_pass, finish_step(step, iter(rows), {}).tokens)
        return np.array(rows, np.float32).reshape(-1, self._spec.vocab_size)

    def _allocate_pool(self) -> None:
        settings = self._settings
        float_bytes = 4 if self.dtype == "float32" else 2
        self._layout = block_layout(self._spec, settings, float_bytes=float_bytes)
        block_bytes = self._layout.block_bytes
        spare_bytes = (
            0 if settings.num_gpu_blocks_override else self._ranks.all_reduce_min(int(self._spare_bytes(block_bytes)))
        )
        self.capacity = fit_capacity(
            self._spec,
            settings,
            block_bytes=block_bytes,
            spare_bytes=spare_bytes,
            max_step_tokens=settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS,
            shape=self._layout.shape,
        )
        self.pool: Pool
        if self._on_cpu:
            self.pool = host_pool(self.capacity, block_bytes)
        else:
            self.pool = DevicePool(self.capacity.pool_blocks, block_bytes // float_bytes, self.dtype)

    def _spare_bytes(self, block_bytes: int) -> float:
        settings = self._settings
        if self._on_cpu:
            longest_blocks = self._layout.shape.max_blocks(wanted_model_len(self._spec, settings), settings.block_size)
            longest_sequence_bytes = (longest_blocks + 8) * block_bytes
            wanted_bytes = max(_CPU_POOL_BYTES // self._spec.shard.size, longest_sequence_bytes)
            return min(wanted_bytes, available_memory_bytes() / 2 / self._processes_on_device)
        try:
            total_bytes = int(paddle.device.get_device_properties(self._device).total_memory)
            used_bytes = int(paddle.device.max_memory_reserved(self._device))
        except (AttributeError, ValueError, RuntimeError) as error:
            raise UserError(f"Paddle cannot tell {self._device}'s memory; give --num-gpu-blocks-override") from error
        share_bytes = total_bytes * settings.gpu_memory_utilization / self._processes_on_device
        return share_bytes - used_bytes - _DEVICE_WORKSPACE_BYTES

    def _prepare_thread(self) -> None:
        paddle.set_device(self._device)
        paddle.set_grad_enabled(False)
        use_cores(self._processes_on_device)

    def _plan(self, step: Step, kept_rows: list[int] | None = None) -> PaddleOps:
        self._kernels.plan(step)
        return PaddleOps(
            step,
            kernels=self._kernels,
            collectives=self._decoder.collectives,
            norm_eps=self._spec.norm_eps,
            kept_rows=kept_rows,
        )

    def _run(self, step: Step) -> _ForwardPass:
        rows = sampled_rows(step)
        media = self._media.prepare(step) if self._media else None
        if self._proposer:
            ops = self._plan(step)
            hidden = self._decoder.forward(ops, sample=True, media=media)
            return _ForwardPass(step, ops, sampled_hidden=take_rows(hidden, rows) if rows else None, all_hidden=hidden)
        ops = self._plan(step, kept_rows=rows)
        ops.modalities = find_modalities(step, self._spec.vision_token_ids, self._encoder_ops)
        hidden = self._decoder.forward(ops, sample=bool(rows), media=media)
        if hidden is None:
            self._wait_for_device()
        return _ForwardPass(step, ops, sampled_hidden=hidden, all_hidden=None)

    def _finish(self, running: Future[_ForwardPass], edits: LogitsEdits) -> StepOutput:
        forward_pass = running.result()
        logits = self._project(forward_pass.sampled_hidden)
        if self._spec.shard.rank == 0:
            output = finish_step(forward_pass.step, logits, edits)
        else:
            # Only rank 0 samples, but every rank has its part in computing the logits.
            output = StepOutput(tokens=[])
            for _ in logits:
                pass
        if self._proposer:
            output.drafts = self._propose(self._proposer, forward_pass, output.tokens)
        return output

    def _propose(
        self, proposer: PaddleProposer, forward_pass: _ForwardPass, samples: list[int]
    ) -> dict[int, list[int]]:
        num_samples = count_samples(forward_pass.step)
        if self._ranks.size > 1 and num_samples:
            # The other ranks add zeros to rank 0's samples. FP32 holds any token's id exactly.
            own_samples = np.array(samples or [0] * num_samples, np.float32)
            samples = self._ranks.all_reduce(own_samples).astype(int).tolist()
        drafts = proposer.propose(forward_pass.step, forward_pass.ops, forward_pass.all_hidden, samples)
        self._wait_for_device()
        return drafts

    def _project(self, hidden: Tensor | None) -> Iterator[NDArray[np.float32]]:
        """Yields the logits of each row."""
        if hidden is None:
            return
        for first in range(0, hidden.shape[0], _MAX_LOGIT_ROWS):
            rows = hidden[first : first + _MAX_LOGIT_ROWS]
            yield from self._decoder.logits(rows, apply_linear).astype("float32").numpy()

    def _wait_for_device(self) -> None:
        """A step counts as finished when it returns, so work whose result nobody reads has to be waited for."""
        if not self._on_cpu:
            paddle.device.synchronize()


def _choose_device(wanted: str | None) -> str:
    if wanted:
        default_kind = paddle.get_device().partition(":")[0]
        if wanted.isdigit() and default_kind == "cpu":
            raise UserError(f"--device {wanted} names a GPU, but the installed Paddle finds none")
        try:
            paddle.set_device(f"{default_kind}:{wanted}" if wanted.isdigit() else wanted)
        except ValueError as error:
            raise UserError(f"the installed Paddle cannot use --device {wanted}: {error}") from error
    return str(paddle.get_device())
