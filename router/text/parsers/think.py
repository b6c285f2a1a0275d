"""Qwen3 and DeepSeek-R1: the answer begins with its reasoning, between `<think>` tags."""

from pdserve.router.text.parsers.base import ReasoningFormat

REASONING = ReasoningFormat(
    names=("qwen3", "deepseek_r1", "ernie-45-vl"),
    fits=lambda template: "<think>" in template or "</think>" in template,
    start="<think>",
    end="</think>",
)
