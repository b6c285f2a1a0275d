"""Chooses each token's experts and lists each expert's tokens, on the device and in buffers of a fixed size."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.engine.backends.cuda.linear import matrix_vector
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.decoder import Tensor


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor  # [high|low * expert, hidden]
    bias: Tensor | None
    mixture: MoEConfig
    held: range


@dataclass(frozen=True, slots=True)
class Routes:
    """A *pair* is one choice of one token, and is numbered token * top_k + choice."""

    experts: Tensor  # [token, choice]; -1 for padding, and for an expert of another rank
    weights: Tensor  # [token, choice], FP32
    counts: Tensor | None  # [expert]. A single token needs neither this nor `pairs`.
    pairs: Tensor | None  # [expert, token]: the first `counts` of each row, in any order


def make_router(weight: Tensor, bias: Tensor | None, mixture: MoEConfig, held: range, dtype: torch.dtype) -> Router:
    """Routers are trained in FP32. As the sum of two 16-bit matrices, one keeps its precision on tensor cores."""
    high = weight.to(dtype)
    return Router(torch.cat([high, (weight - high).to(dtype)]), bias, mixture, held)


def route(x: Tensor, router: Router, slots: Tensor) -> Routes:
    """A token whose slot is -1 is padding, and takes no expert."""
    if len(x) == 1:
        return choose(matrix_vector(x, router.weight, dtype=torch.float32), router, slots)
    return choose(torch.mm(x, router.weight.T, out_dtype=torch.float32), router, slots)


def choose(logits: Tensor, router: Router, slots: Tensor) -> Routes:
    """`MoEConfig.choose` on the device. `logits` is [token, high|low * expert]."""
    mixture = router.mixture
    held = router.held
    tokens = len(logits)
    experts = slots.new_empty(tokens, mixture.top_k)
    weights = logits.new_empty(tokens, mixture.top_k)
    counts = pairs = None
    if tokens > 1:
        counts = slots.new_zeros(len(held))
        pairs = slots.new_empty(len(held), tokens)
    _choose[(tokens,)](
        logits,
        router.bias,
        slots,
        experts,
        weights,
        counts,
        pairs,
        held.start,
        held.stop,
        mixture.num_experts,
        mixture.top_k,
        mixture.sigmoid,
        mixture.num_groups,
        mixture.top_groups,
        mixture.least_sum,
        mixture.scale,
        *map(triton.next_power_of_2, (mixture.num_experts, mixture.top_k, mixture.num_groups)),
        num_warps=1,
        launch_pdl=overlaps(),
    )
    return Routes(experts, weights, counts, pairs)


@triton.jit
def _first_best(merits: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(merits == tl.max(merits), indices, 1 << 30))


@triton.jit
def _keep_best_groups(
    merits: tl.tensor, group_of: tl.tensor, GROUPS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    groups = tl.arange(0, BLOCK)
    member = group_of[None, :] == groups[:, None]
    grouped = tl.where(member, merits[None, :], -float("inf"))
    best, at = tl.max(grouped, 1, return_indices=True)
    second = tl.max(tl.where(tl.arange(0, merits.shape[0])[None, :] == at[:, None], -float("inf"), grouped), 1)
    totals = tl.where(groups < GROUPS, best + second, -float("inf"))
    kept = group_of < 0
    for _ in tl.static_range(TOP):
        group = _first_best(totals, groups)
        kept |= group_of == group
        totals = tl.where(groups == group, -float("inf"), totals)
    return tl.where(kept, merits, -float("inf"))


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor | None,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor | None,
    pairs: tl.tensor,
    first_held: int,
    end_held: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    LEAST_SUM: tl.constexpr,
    SCALE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    everyone = tl.arange(0, EXPERT_BLOCK)
    choices = tl.arange(0, CHOICE_BLOCK)
    real = everyone < EXPERTS
    live = tl.load(slots + token) >= 0
    await_inputs()
    row = logits + token * 2 * EXPERTS + everyone
    scores = tl.load(row, real, -float("inf")) + tl.load(row + EXPERTS, real, 0.0)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + everyone, real, 0.0)
    # A token of NaNs must still choose distinct experts that exist, or it would overrun a list.
    merits = tl.where(real, tl.where(merits == merits, merits, 0.0), -float("inf"))
    if TOP_GROUPS < GROUPS:
        merits = _keep_best_groups(merits, everyone // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS, GROUP_BLOCK)

    chosen = tl.full([CHOICE_BLOCK], -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        expert = _first_best(merits, everyone)
        chosen = tl.where(choices == choice, expert, chosen)
        merits = tl.where(everyone == expert, -float("inf"), merits)
    shares = tl.sum(tl.where(chosen[:, None] == everyone[None, :], scores[None, :], 0.0), 1)
    if LEAST_SUM is not None:
        shares /= tl.maximum(tl.sum(shares), LEAST_SUM)

    pair = token * TOP_K + choices
    local = chosen - first_held
    ours = live & (local >= 0) & (chosen < end_held)
    tl.store(experts + pair, tl.where(ours, local, -1), choices < TOP_K)
    tl.store(weights + pair, shares * SCALE, choices < TOP_K)
    if counts is not None:
        place = tl.atomic_add(counts + local, 1, ours, sem="relaxed")
        tl.store(pairs + local * tl.num_programs(0) + place, pair, ours)
