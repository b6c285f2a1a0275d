"""Calls the backend's operations with the shapes of real models, so that it chooses the kernels and tilings itself.

The tensors are on PyTorch's meta device. They have no memory, but the types, strides and alignment of real ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pdserve.engine.backends.cuda import chunk_attention, decode_attention, experts, kernels, routing
from pdserve.engine.backends.cuda.activation import scale_by_gate
from pdserve.engine.backends.cuda.edits import apply_edits
from pdserve.engine.backends.cuda.encoder_ops import Rotation, rotate_patches
from pdserve.engine.backends.cuda.flashinfer_chunks import apply_sinks_and_gates
from pdserve.engine.backends.cuda.gated_delta.chunks import run_long_sequences
from pdserve.engine.backends.cuda.gated_delta.decodes import run_short_sequences
from pdserve.engine.backends.cuda.gated_delta.heads import LayerTensors, Sizes
from pdserve.engine.backends.cuda.gathering import gather
from pdserve.engine.backends.cuda.linear import apply_linear, linear_onto, make_linear, norm_linear
from pdserve.engine.backends.cuda.logprobs import score
from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear
from pdserve.engine.backends.cuda.quantized.mxfp4 import make_mxfp4_experts
from pdserve.engine.backends.cuda.sampler import sample
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit
from pdserve.engine.layers.activation import GELU_TANH, clamped_swiglu
from pdserve.engine.layers.gated_delta import Projections
from pdserve.engine.layers.ops import ExpertEpilogue, Linear, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import Activations, Kind, Quantized
from pdserve.engine.quantization.mxfp4 import GROUP_SIZE, Mxfp4
from scripts.kernel_check.latent_attention import run_latent_attention

# The sizes of a step lie so close together that none of the tilings falls between two.
_TOKENS = (*range(1, 16), *range(16, 512, 16), *range(512, 8193, 256))
_EPS = 1e-6
_VOCAB = 151_936
_BLOCK_SIZE = 16
# These are the sizes of Qwen3-8B's MLP.
_HIDDEN = 4096
_MLP_WIDTH = 12_288
# A single token's tiling follows from the length of a row. These are from Qwen3-0.6B to Llama-3-70B.
_ROW_LENGTHS = (1024, 2048, 28_672)
_MOE_HIDDEN = 2048
_QWEN3_MOE = MoEConfig(layers=(), num_experts=128, top_k=8, width=768, least_sum=0.0)
_GROUPED_MOE = replace(_QWEN3_MOE, num_experts=256, sigmoid=True, num_groups=8, top_groups=4, scale=2.5)
_DEEPSEEK_V2_MOE = replace(_QWEN3_MOE, num_experts=160, top_k=6, num_groups=8, top_groups=3, group_score_experts=1)
_QWEN3_NEXT_MOE = replace(_QWEN3_MOE, num_experts=512, top_k=10)
_GPT_OSS_MOE = replace(_QWEN3_MOE, num_experts=32, top_k=4, width=2880, bias_in_logits=True)


@dataclass(frozen=True)
class Form:
    """How a matrix is quantized, by a scheme or in a checkpoint."""

    kind: Kind
    group: int | None = None  # None gives each row one scale.
    activations: Activations | None = None
    reordered: bool = False


# Zero points are not listed: integer codes get the same kernels with and without them.
_FORMS = {
    "int8": Form("int8"),
    "int8-g128": Form("int8", group=128),
    "int4-g32": Form("int4", group=32),
    "int4-g128": Form("int4", group=128, reordered=True),
    "nvfp4": Form("fp4", group=16),
    "fp8": Form("fp8", activations="fp8"),
    "fp8-g32": Form("fp8", group=32, activations="fp8"),
    "fp8-g128": Form("fp8", group=128, activations="fp8"),
    "w8a8": Form("int8", activations="int8"),
    "w8a8-g32": Form("int8", group=32, activations="int8"),
    "w8a8-g128": Form("int8", group=128, activations="int8"),
}


def _empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _quantized(form: Form, outputs: int, inputs: int) -> Quantized:
    groups = inputs // (form.group or inputs)
    return Quantized(
        kind=form.kind,
        codes=_empty(outputs, inputs, dtype=torch.int8 if form.kind == "int8" else torch.uint8),
        scales=_empty(outputs, groups, dtype=torch.uint8 if form.kind == "fp4" else torch.float32),
        factors=_empty(outputs, dtype=torch.float32) if form.kind == "fp4" else None,
        activations=form.activations,
        order=np.arange(inputs, dtype=np.int32) if form.reordered else None,
    )


def _linear(form: Form | None, dtype: torch.dtype, outputs: int, inputs: int, *, biased: bool = False) -> Linear:
    bias = _empty(outputs, dtype=dtype) if biased else None
    if form is None:
        return make_linear([_empty(outputs, inputs, dtype=dtype)], [bias] if biased else [])
    return make_quantized_linear(_quantized(form, outputs, inputs), bias, scratch=_empty(0, dtype=dtype))


def _mlp(form: Form | None, dtype: torch.dtype) -> None:
    gate_up = _linear(form, dtype, outputs=2 * _MLP_WIDTH, inputs=_HIDDEN)
    down = _linear(form, dtype, outputs=_HIDDEN, inputs=_MLP_WIDTH)
    gain = _empty(_HIDDEN, dtype=dtype)
    for tokens in _TOKENS:
        x = _empty(tokens, _HIDDEN, dtype=dtype)
        inner, residual = norm_linear(x, torch.empty_like(x), gain, _EPS, gate_up, gated=True)
        linear_onto(inner, down, residual)


def _single_token(form: Form | None, dtype: torch.dtype) -> None:
    for inputs in _ROW_LENGTHS:
        apply_linear(_empty(1, inputs, dtype=dtype), _linear(form, dtype, outputs=_HIDDEN, inputs=inputs, biased=True))


def _experts(form: Form | None, dtype: torch.dtype) -> None:
    count = _QWEN3_MOE.num_experts
    width = _QWEN3_MOE.width
    if form is None:
        gates = [_empty(width, _MOE_HIDDEN, dtype=dtype)] * count
        downs = [_empty(_MOE_HIDDEN, width, dtype=dtype)] * count
        mix = partial(experts.mix, experts=experts.make_experts(gates, gates, downs))
    else:
        gate_ups = [_quantized(form, outputs=2 * width, inputs=_MOE_HIDDEN)] * count
        downs = [_quantized(form, outputs=_MOE_HIDDEN, inputs=width)] * count
        mix = partial(make_quantized_experts(gate_ups, downs, dtype).mix)
    router = _router(_QWEN3_MOE, dtype)
    for tokens in _TOKENS:
        x = _empty(tokens, _MOE_HIDDEN, dtype=dtype)
        mix(x, routing.route(x, router, slots=_empty(tokens)), shared=torch.empty_like(x))


def _router(config: MoEConfig, dtype: torch.dtype) -> routing.Router:
    weight = _empty(config.num_experts, _MOE_HIDDEN, dtype=torch.float32)
    bias = _empty(config.num_experts, dtype=torch.float32) if config.sigmoid or config.bias_in_logits else None
    return routing.make_router(weight, bias, config, held=range(config.num_experts), dtype=dtype)


def _routing(dtype: torch.dtype) -> None:
    for tokens in (1, 2):
        x = _empty(tokens, _MOE_HIDDEN, dtype=dtype)
        for config in (_GROUPED_MOE, _DEEPSEEK_V2_MOE, _QWEN3_NEXT_MOE):
            routing.route(x, _router(config, dtype), slots=_empty(tokens))
    scale_by_gate(torch.empty_like(x), x, gate=x[:1])


def _gelu_mlp(form: Form | None, dtype: torch.dtype) -> None:
    gate_up = _linear(form, dtype, outputs=2 * _MLP_WIDTH, inputs=_HIDDEN)
    down = _linear(form, dtype, outputs=_HIDDEN, inputs=_MLP_WIDTH)
    for tokens in (1, 2, 256, 8192):
        inner = apply_linear(_empty(tokens, _HIDDEN, dtype=dtype), gate_up, gated=True, activation=GELU_TANH)
        apply_linear(inner, down)


def _gpt_oss_experts(stored: str, dtype: torch.dtype) -> None:
    count = _GPT_OSS_MOE.num_experts
    size = _GPT_OSS_MOE.width  # This is its hidden size too.
    epilogue = ExpertEpilogue(
        activation=clamped_swiglu(alpha=1.702, limit=7.0),
        gate_up_bias=_empty(count, 2 * size, dtype=dtype),
        down_bias=_empty(count, size, dtype=dtype),
    )

    def in_mxfp4(outputs: int) -> list[Mxfp4]:
        codes = _empty(outputs, size // 2, dtype=torch.uint8)
        return [Mxfp4(codes=codes, exponents=_empty(outputs, size // GROUP_SIZE, dtype=torch.uint8))] * count

    if stored == "mxfp4":
        mix = partial(make_mxfp4_experts(in_mxfp4(2 * size), in_mxfp4(size), epilogue, dtype).mix)
    elif stored == "floats":
        matrices = [_empty(size, size, dtype=dtype)] * count
        mix = partial(experts.mix, experts=experts.make_experts(matrices, matrices, matrices, epilogue))
    else:
        gate_ups = [_quantized(_FORMS[stored], outputs=2 * size, inputs=size)] * count
        downs = [_quantized(_FORMS[stored], outputs=size, inputs=size)] * count
        mix = partial(make_quantized_experts(gate_ups, downs, dtype, epilogue).mix)
    router = _router(_GPT_OSS_MOE, dtype)
    for tokens in (1, 2):
        routes = routing.route(_empty(tokens, _MOE_HIDDEN, dtype=dtype), router, slots=_empty(tokens))
        mix(_empty(tokens, size, dtype=dtype), routes, shared=None)


def _attention(dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> None:
    rows = 4
    queries = _empty(rows, heads, dim, dtype=dtype)
    qkv = _empty(rows, (heads + 2 * kv_heads) * dim, dtype=dtype)
    rope = _empty(rows, dim, dtype=torch.float32)
    norms = (_empty(dim, dtype=dtype), _empty(dim, dtype=dtype))
    table = _empty(rows * decode_attention.SPLIT_WORDS)  # This stands for each of a step's vectors of integers.
    scratch = decode_attention.make_scratch(
        max_decodes=rows, num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, device=queries.device
    )
    gathered = _empty(2, _BLOCK_SIZE, kv_heads, dim, dtype=dtype)
    for pool_dtype, scales in ((dtype, None), (torch.uint8, (0.5, 0.5))):
        pool = _empty(rows, kv_heads, 36, 2, _BLOCK_SIZE, dim, dtype=pool_dtype)
        keys = pool[:, :, 1, 0]
        for mrope in (None, (table, table)):
            kernels.rope_and_store(qkv, table, table, rope, norms, queries, keys, _EPS, scales, mrope=mrope)
        decode_attention.attend(
            queries,
            keys=keys,
            block_tables=table,
            kv_splits=table,
            num_splits=rows,
            scratch=scratch,
            out=torch.empty_like(queries),
            scales=scales,
        )
        gather(
            keys,
            block_tables=table,
            table_offsets=table,
            key_offsets=table,
            num_sequences=rows,
            max_length=_BLOCK_SIZE,
            out=gathered,
            scales=scales,
        )


def _gated_delta(dtype: torch.dtype) -> None:
    """These are the sizes of Qwen3.5-9B."""
    rows = 256
    sizes = Sizes(
        key_heads=16,
        value_heads=32,
        dim=128,
        conv_width=4,
        state_rows=144,
        num_shards=4,
        rows_per_block=256,
        state_blocks=108,
        norm_eps=_EPS,
    )
    floats = _empty(rows, dtype=torch.float32)
    layer = LayerTensors(pool=floats, first_state_row=0, conv=floats, a_log=floats, dt_bias=floats, output_norm=floats)
    projected = Projections(*_empty(rows, 12_352, dtype=dtype).split(12_288, dim=1))
    out = _empty(rows, _HIDDEN, dtype=dtype)
    run_short_sequences(projected, layer, sizes, table=_empty(rows), out=out, max_sequences=rows)
    run_long_sequences(projected, layer, sizes, table=_empty(rows), out=out)


def _windowed_attention(dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> None:
    """It has sinks and gates too."""
    rows = 4
    queries = _empty(rows, heads, dim, dtype=dtype)
    qkv = _empty(rows, 2 * (heads + kv_heads) * dim, dtype=dtype)
    rope = _empty(rows, dim, dtype=torch.float32)
    sinks = _empty(heads, dtype=dtype)
    table = _empty(rows)
    scratch = decode_attention.make_scratch(
        max_decodes=rows, num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, device=queries.device
    )
    tiling = chunk_attention.choose_tiling(head_dim=dim, group_size=heads // kv_heads, device=queries.device)
    apply_sinks_and_gates(queries, log_sums=_empty(rows, heads, dtype=torch.float32), sinks=sinks, gates=queries)
    for pool_dtype, scales in ((dtype, None), (torch.uint8, (0.5, 0.5))):
        keys = _empty(rows, kv_heads, 12, 2, _BLOCK_SIZE, dim, dtype=pool_dtype)[:, :, 1, 0]
        kernels.rope_and_store(
            qkv, table, table, rope, (None, None), queries, keys, _EPS, scales, gates=queries, tables=(table, table)
        )
        shared: dict[str, Any] = {"keys": keys, "block_tables": table, "out": queries, "scales": scales}
        shared |= {"softmax_scale": 0.1, "sinks": sinks, "gates": queries}
        decode_attention.attend(queries, kv_splits=table, num_splits=rows, scratch=scratch, **shared)
        chunk_attention.attend(queries, tiles=table, num_tiles=1, tiling=tiling, window=1024, **shared)


def _embedding_and_sampling(dtype: torch.dtype) -> None:
    rows = 4
    table = _empty(rows)
    x = kernels.embed(_empty(_VOCAB, _HIDDEN, dtype=dtype), tokens=table, feeds=table, samples=table)
    kernels.add_norm(x, None, _empty(_HIDDEN, dtype=dtype), _EPS)
    logits = _empty(rows, _VOCAB, dtype=dtype)
    _, edited = apply_edits(logits, {0: LogitsEdit(np.empty(0, ADJUSTMENT))})
    sample(logits, parameters=table, out=table)
    sample(edited, parameters=table, out=table)
    score(logits, tokens=table, tops=table)


def _encoder(dtype: torch.dtype) -> None:
    """These are the sizes of Qwen3-VL-8B's vision transformer."""
    x = _empty(4, 1152, dtype=dtype)
    kernels.add_norm(x, x, x[0], _EPS, bias=x[0])
    rotation = Rotation(table=_empty(4, 2, 18, dtype=torch.float32), positions=_empty(4, 2, dtype=torch.int64))
    rotate_patches(_empty(4, 3, 16, 72, dtype=dtype), rotation)


def _kv_transfer() -> None:
    """Its caller needs a driver, so this repeats the launch. The kernel has only this one specialization."""
    from kvtransfer.cuda.gather import _TILE_WORDS, _WARPS, _gather

    _gather[(1,)](_empty(4, 2, dtype=torch.int64), 1024, _TILE_WORDS, num_warps=_WARPS)


def _list_cases() -> dict[str, Callable[[], None]]:
    cases: dict[str, Callable[[], None]] = {"kv-transfer": _kv_transfer}
    weights: dict[str, tuple[Form | None, torch.dtype]] = {
        **{name: (form, torch.bfloat16) for name, form in _FORMS.items()},
        "bfloat16": (None, torch.bfloat16),
        "float16": (None, torch.float16),
        # In float16, FP8 layers also keep the long steps that otherwise go to PyTorch.
        "fp8-float16": (_FORMS["fp8"], torch.float16),
    }
    for name, (form, dtype) in weights.items():
        cases[f"experts/{name}"] = partial(_experts, form, dtype)
        cases[f"mlp/{name}"] = partial(_mlp, form, dtype)
        cases[f"single-token/{name}"] = partial(_single_token, form, dtype)
    for name in ("bfloat16", "float16"):
        dtype = getattr(torch, name)
        cases[f"sampling/{name}"] = partial(_embedding_and_sampling, dtype)
        cases[f"gated-delta/{name}"] = partial(_gated_delta, dtype)
        cases[f"latent-attention/{name}"] = partial(run_latent_attention, dtype)
        cases[f"encoder/{name}"] = partial(_encoder, dtype)
        cases[f"routing/{name}"] = partial(_routing, dtype)
        cases[f"gpt-oss-experts/mxfp4-{name}"] = partial(_gpt_oss_experts, "mxfp4", dtype)
        for heads, kv_heads, dim in ((14, 2, 64), (32, 8, 128), (32, 1, 256)):
            cases[f"attention-{dim}/{name}"] = partial(_attention, dtype, heads=heads, kv_heads=kv_heads, dim=dim)
    for name in ("floats", "fp8"):
        cases[f"gpt-oss-experts/{name}"] = partial(_gpt_oss_experts, name, torch.bfloat16)
    for name in ("bfloat16", "fp8"):
        cases[f"gelu-mlp/{name}"] = partial(_gelu_mlp, *weights[name])
    for heads, kv_heads, dim in ((64, 8, 64), (32, 8, 128), (16, 8, 256)):
        cases[f"windowed-{dim}/bfloat16"] = partial(_windowed_attention, torch.bfloat16, heads, kv_heads, dim)
    return cases


CASES = _list_cases()
