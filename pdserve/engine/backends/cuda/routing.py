"""MoE routing: chooses each token's top-k experts and lists each expert's tokens.

It all happens on the device and in buffers of a fixed size, so a CUDA graph can capture it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.engine.backends.cuda.linear import gemv
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.layers.routing import MoEConfig


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor  # [2 * expert, hidden]: the FP32 weights rounded to 16 bits, and then what the rounding left out
    bias: Tensor | None
    mixture: MoEConfig
    held: range  # the experts that this rank holds


@dataclass(frozen=True, slots=True)
class Routes:
    """A *pair* is a token together with one of its top-k choices. Its number is token * top_k + choice."""

    experts: Tensor  # [token, choice]; -1 for a padding token, and for an expert of another rank
    weights: Tensor  # [token, choice], FP32
    # These two are None in a step of one token, which does not need them.
    counts: Tensor | None  # [expert]: the number of pairs that each expert has
    pairs: Tensor | None  # [expert, token]: each row starts with that expert's pairs, in any order


def make_router(weight: Tensor, bias: Tensor | None, mixture: MoEConfig, held: range, dtype: torch.dtype) -> Router:
    """Routers are trained in FP32. Splitting the weights into two 16-bit terms keeps that precision on tensor cores."""
    high = weight.to(dtype)
    low = (weight - high).to(dtype)
    return Router(weight=torch.cat([high, low]), bias=bias, mixture=mixture, held=held)


def route(x: Tensor, router: Router, slots: Tensor) -> Routes:
    """A token whose slot is -1 is padding, and goes to no expert."""
    if len(x) == 1:
        logits = gemv(x, router.weight, dtype=torch.float32)
    else:
        logits = torch.mm(x, router.weight.T, out_dtype=torch.float32)
    return choose(logits, router, slots)


def choose(logits: Tensor, router: Router, slots: Tensor) -> Routes:
    """Does on the device what `MoEConfig.choose` defines. `logits` is [token, 2 * expert], as `Router.weight` gives."""
    config = router.mixture
    num_tokens = len(logits)
    experts = slots.new_empty(num_tokens, config.top_k)
    weights = logits.new_empty(num_tokens, config.top_k)
    counts = None
    pairs = None
    if num_tokens > 1:
        counts = slots.new_zeros(len(router.held))
        pairs = slots.new_empty(len(router.held), num_tokens)
    _choose[(num_tokens,)](
        logits,
        router.bias,
        slots,
        experts,
        weights,
        counts,
        pairs,
        held_start=router.held.start,
        held_stop=router.held.stop,
        EXPERTS=config.num_experts,
        TOP_K=config.top_k,
        SIGMOID=config.sigmoid,
        GROUPS=config.num_groups,
        TOP_GROUPS=config.top_groups,
        MIN_WEIGHT_SUM=config.least_sum,
        SCALE=config.scale,
        BLOCK_EXPERTS=triton.next_power_of_2(config.num_experts),
        BLOCK_CHOICES=triton.next_power_of_2(config.top_k),
        BLOCK_GROUPS=triton.next_power_of_2(config.num_groups),
        num_warps=1,
        launch_pdl=overlaps(),
    )
    return Routes(experts=experts, weights=weights, counts=counts, pairs=pairs)


@triton.jit
def _argmax(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Returns the id of the largest value. The lowest id wins a tie."""
    return tl.min(tl.where(values == tl.max(values), ids, 1 << 30))


@triton.jit
def _keep_top_groups(
    scores: tl.tensor,
    group_of_expert: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Sets the scores outside the top groups to -inf. A group's score is the sum of its two best experts' scores."""
    groups = tl.arange(0, BLOCK_GROUPS)
    is_member = group_of_expert[None, :] == groups[:, None]
    member_scores = tl.where(is_member, scores[None, :], -float("inf"))
    best, best_expert = tl.max(member_scores, axis=1, return_indices=True)
    is_best = tl.arange(0, scores.shape[0])[None, :] == best_expert[:, None]
    second_best = tl.max(tl.where(is_best, -float("inf"), member_scores), axis=1)
    group_scores = tl.where(groups < GROUPS, best + second_best, -float("inf"))
    is_kept = group_of_expert < 0  # This is false for every expert.
    for _ in tl.static_range(TOP_GROUPS):
        group = _argmax(group_scores, groups)
        is_kept |= group_of_expert == group
        group_scores = tl.where(groups == group, -float("inf"), group_scores)
    return tl.where(is_kept, scores, -float("inf"))


@triton.jit(do_not_specialize=["held_start", "held_stop"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor | None,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor | None,
    pairs: tl.tensor,
    held_start: int,
    held_stop: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    MIN_WEIGHT_SUM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program routes one token. The biased scores choose its experts, and the unbiased scores weight them."""
    token = tl.program_id(0)
    expert_ids = tl.arange(0, BLOCK_EXPERTS)
    choices = tl.arange(0, BLOCK_CHOICES)
    expert_mask = expert_ids < EXPERTS
    is_real_token = tl.load(slots + token) >= 0
    await_inputs()

    logit_ptrs = logits + token * 2 * EXPERTS + expert_ids
    high = tl.load(logit_ptrs, mask=expert_mask, other=-float("inf"))
    low = tl.load(logit_ptrs + EXPERTS, mask=expert_mask, other=0.0)
    scores = high + low
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    biased = scores
    if bias is not None:
        biased += tl.load(bias + expert_ids, mask=expert_mask, other=0.0)
    # A token whose scores are NaN must still choose distinct experts that exist, or it would overrun a row of `pairs`.
    biased = tl.where(biased == biased, biased, 0.0)
    biased = tl.where(expert_mask, biased, -float("inf"))
    if TOP_GROUPS < GROUPS:
        biased = _keep_top_groups(biased, expert_ids // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS, BLOCK_GROUPS)

    top_ids = tl.full([BLOCK_CHOICES], -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        expert = _argmax(biased, expert_ids)
        top_ids = tl.where(choices == choice, expert, top_ids)
        biased = tl.where(expert_ids == expert, -float("inf"), biased)
    is_chosen = top_ids[:, None] == expert_ids[None, :]
    top_weights = tl.sum(tl.where(is_chosen, scores[None, :], 0.0), axis=1)
    if MIN_WEIGHT_SUM is not None:
        top_weights /= tl.maximum(tl.sum(top_weights), MIN_WEIGHT_SUM)

    pair_ids = token * TOP_K + choices
    local_ids = top_ids - held_start
    is_local = is_real_token & (local_ids >= 0) & (top_ids < held_stop)
    tl.store(experts + pair_ids, tl.where(is_local, local_ids, -1), choices < TOP_K)
    tl.store(weights + pair_ids, top_weights * SCALE, choices < TOP_K)
    if counts is not None:
        index_in_list = tl.atomic_add(counts + local_ids, 1, mask=is_local, sem="relaxed")
        num_tokens = tl.num_programs(0)
        tl.store(pairs + local_ids * num_tokens + index_in_list, pair_ids, mask=is_local)
