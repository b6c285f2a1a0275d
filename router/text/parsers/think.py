"""Qwen3, DeepSeek, GLM and Kimi: the answer begins with its reasoning, between `<think>` tags."""

from pdserve.router.text.parsers.base import ReasoningFormat

REASONING = ReasoningFormat(
    names=("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "ernie-45-vl"),
    fits=lambda template: "<think>" in template or "</think>" in template,
    start="<think>",
    end="</think>",
)
