"""Cuts prompts to the length that `truncate_prompt_tokens` asks for."""

from dataclasses import dataclass
from typing import Literal

from pdserve.router.api.errors import invalid, too_long, unsupported
from pdserve.router.api.parsing.schema import DEFAULT_COMPLETION_TOKENS, ChatRequest, TextRequest
from pdserve.router.text.model import ServedModel

FIT_CONTEXT = -1  # This value of `truncate_prompt_tokens` keeps as many tokens as leave room for the answer.
# The room that is left for a chat's answer if it has no token limit. It is at most a quarter of the context.
_CHAT_ANSWER_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Truncation:
    max_tokens: int
    side: Literal["left", "right"]  # The side that is cut off.

    def cut(self, tokens: list[int]) -> list[int]:
        if len(tokens) <= self.max_tokens:
            return tokens
        return tokens[-self.max_tokens :] if self.side == "left" else tokens[: self.max_tokens]

    def cut_text(self, tokens: list[int], model: ServedModel) -> list[int]:
        """Cuts the tokens of a text. Its BOS token stays, because models write much worse without it."""
        if len(tokens) <= self.max_tokens or not self.keeps_bos(tokens, model):
            return self.cut(tokens)
        return [tokens[0], *tokens[-(self.max_tokens - 1) :]]

    def keeps_bos(self, tokens: list[int], model: ServedModel) -> bool:
        return self.side == "left" and self.max_tokens > 1 and _is_bos(tokens[0], model)


def truncation_for(request: TextRequest, max_model_len: int | None) -> Truncation | None:
    """`max_model_len` may be None only on a route that counts tokens, and so does not wait for a node."""
    max_tokens = request.truncate_prompt_tokens
    if max_tokens is None:
        return None
    if max_tokens == 0:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for as many tokens as fit")
    if max_tokens == FIT_CONTEXT:
        if max_model_len is None:
            raise unsupported("truncate_prompt_tokens", "this route cannot fit a prompt to the context; give a number")
        max_tokens = _room_for_prompt(request, max_model_len)
    return Truncation(max_tokens=max_tokens, side=request.truncation_side)


def _room_for_prompt(request: TextRequest, max_model_len: int) -> int:
    param, answer_tokens = request.token_limit
    # A cap does not ask for room, so the prompt is not cut in order to make that much.
    if answer_tokens is None or request.token_limit_is_cap:
        default = _CHAT_ANSWER_TOKENS if isinstance(request, ChatRequest) else DEFAULT_COMPLETION_TOKENS
        param = "min_tokens"
        answer_tokens = max(min(default, max_model_len // 4), request.min_tokens, 1)
    if answer_tokens >= max_model_len:
        raise too_long(param, max_model_len, f"{answer_tokens} tokens in {param} leave no room for a prompt")
    return max_model_len - answer_tokens


def _is_bos(token: int, model: ServedModel) -> bool:
    return model.encode([""], add_special_tokens=True)[0][:1] == [token]
