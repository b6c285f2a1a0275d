"""MoE routing: chooses each token's top-k experts and lists each expert's tokens.

It all happens on the device and in buffers of a fixed size, so a CUDA graph can capture it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.linear import gemv
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.layers.routing import MoEConfig

# For so few tokens, the time of the logits is all latency, and our own split-K kernel has less than cuBLAS.
_MAX_SPLIT_K_TOKENS = 256
_SPLIT_TOKENS = 16
_SPLIT_ROWS = 32
_SPLIT_COLUMNS = 512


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
        return choose(gemv(x, router.weight, dtype=torch.float32), router, slots)
    if len(x) > _MAX_SPLIT_K_TOKENS:
        return choose(torch.mm(x, router.weight.T, out_dtype=torch.float32), router, slots)
    num_rows, hidden = router.weight.shape
    num_splits = ceil_div(hidden, _SPLIT_COLUMNS)
    logits = x.new_empty(len(x), num_splits * num_rows, dtype=torch.float32)
    counts = slots.new_empty(len(router.held))
    _partial_logits[(ceil_div(num_rows, _SPLIT_ROWS), num_splits, ceil_div(len(x), _SPLIT_TOKENS))](
        x,
        router.weight,
        logits,
        counts,
        num_tokens=len(x),
        num_counts=len(counts),
        N=num_rows,
        K=hidden,
        BLOCK_M=_SPLIT_TOKENS,
        BLOCK_N=_SPLIT_ROWS,
        BLOCK_K=_SPLIT_COLUMNS,
        launch_pdl=overlaps(),
    )
    return choose(logits, router, slots, counts)


def choose(logits: Tensor, router: Router, slots: Tensor, counts: Tensor | None = None) -> Routes:
    """Does on the device what `MoEConfig.choose` defines.

    `logits` is [token, term * expert], and a logit is the sum of its terms. `counts`, if given, must hold zeros.
    """
    config = router.mixture
    num_tokens = len(logits)
    experts = slots.new_empty(num_tokens, config.top_k)
    weights = logits.new_empty(num_tokens, config.top_k)
    pairs = None
    if num_tokens > 1:
        if counts is None:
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
        TERMS=logits.shape[1] // config.num_experts,
        BIAS_IN_LOGITS=config.bias_in_logits,
        TOP_K=config.top_k,
        SIGMOID=config.sigmoid,
        GROUPS=config.num_groups,
        TOP_GROUPS=config.top_groups,
        GROUP_SCORE_EXPERTS=config.group_score_experts,
        MIN_WEIGHT_SUM=config.least_sum,
        SCALE=config.scale,
        BLOCK_EXPERTS=triton.next_power_of_2(config.num_experts),
        BLOCK_CHOICES=triton.next_power_of_2(config.top_k),
        BLOCK_GROUPS=triton.next_power_of_2(config.num_groups),
        num_warps=1,
        launch_pdl=overlaps(),
    )
    return Routes(experts=experts, weights=weights, counts=counts, pairs=pairs)


@triton.jit(do_not_specialize=["num_tokens", "num_counts"])
def _partial_logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    num_counts: int,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes `logits`, [token, split, row], with one dot in each program. It also zeroes `counts`, to save a launch."""
    split = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    columns = split * BLOCK_K + tl.arange(0, BLOCK_K)
    tokens = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    weight_tile = tl.load(weight + rows * K + columns[:, None], (rows < N) & (columns[:, None] < K), other=0.0)
    await_inputs()
    x_tile = tl.load(x + tokens * K + columns[None, :], (tokens < num_tokens) & (columns[None, :] < K), other=0.0)
    logit_ptrs = logits + (tokens * tl.cdiv(K, BLOCK_K) + split) * N + rows
    tl.store(logit_ptrs, tl.dot(x_tile, weight_tile), (tokens < num_tokens) & (rows < N))
    if split == 0 and tl.program_id(2) == 0:
        tl.store(counts + rows, 0, rows < num_counts)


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
    GROUP_SCORE_EXPERTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Sets the scores outside the top groups to -inf."""
    groups = tl.arange(0, BLOCK_GROUPS)
    is_member = group_of_expert[None, :] == groups[:, None]
    member_scores = tl.where(is_member, scores[None, :], -float("inf"))
    group_scores, best_expert = tl.max(member_scores, axis=1, return_indices=True)
    if GROUP_SCORE_EXPERTS == 2:
        is_best = tl.arange(0, scores.shape[0])[None, :] == best_expert[:, None]
        group_scores += tl.max(tl.where(is_best, -float("inf"), member_scores), axis=1)
    group_scores = tl.where(groups < GROUPS, group_scores, -float("inf"))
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
    TERMS: tl.constexpr,
    BIAS_IN_LOGITS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SCORE_EXPERTS: tl.constexpr,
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
    if bias is not None:
        biases = tl.load(bias + expert_ids, mask=expert_mask, other=0.0)
    await_inputs()

    logit_ptrs = logits + token * TERMS * EXPERTS + expert_ids
    scores = tl.load(logit_ptrs, mask=expert_mask, other=-float("inf"))
    for term in tl.static_range(1, TERMS):
        scores += tl.load(logit_ptrs + term * EXPERTS, mask=expert_mask, other=0.0)
    if BIAS_IN_LOGITS:
        scores += biases
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    biased = scores
    if bias is not None and not BIAS_IN_LOGITS:
        biased += biases
    # A token whose scores are NaN must still choose distinct experts that exist, or it would overrun a row of `pairs`.
    biased = tl.where(biased == biased, biased, 0.0)
    biased = tl.where(expert_mask, biased, -float("inf"))
    if TOP_GROUPS < GROUPS:
        group_of_expert = expert_ids // (EXPERTS // GROUPS)
        biased = _keep_top_groups(biased, group_of_expert, GROUPS, TOP_GROUPS, GROUP_SCORE_EXPERTS, BLOCK_GROUPS)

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
