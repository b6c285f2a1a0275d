"""Turns a request's penalties, biases, banned and allowed tokens and reasoning limit into the nodes' `Rules`."""

from dataclasses import replace

from pdserve.common.sampling import MAX_BAD_WORD_TOKENS, NO_RULES, Reasoning, Rules
from pdserve.router.api.answering.prompts import check_in_vocabulary
from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.parsing.schema import ChatRequest, TextRequest
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers.answer_parser import AnswerMarkup


def rules_for(request: TextRequest, model: ServedModel, markup: AnswerMarkup | None, *, has_grammar: bool) -> Rules:
    """Returns the rules without the grammar, which the caller adds once it is checked. Blocks while it tokenizes."""
    bias = {int(token): value for token, value in (request.logit_bias or {}).items()}
    check_in_vocabulary(max(bias, default=0), model, "logit_bias")
    check_in_vocabulary(max(request.allowed_token_ids, default=0), model, "allowed_token_ids")
    rules = Rules(
        logit_bias=tuple((token, value) for token, value in bias.items() if value),
        repetition_penalty=request.repetition_penalty or model.defaults.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        min_tokens=request.min_tokens,
        bad_words=_bad_words(request, model),
        reasoning=_reasoning(request, model, markup, has_grammar) if isinstance(request, ChatRequest) else None,
        allowed_tokens=request.allowed_token_ids,
    )
    return NO_RULES if rules == NO_RULES else rules


def _bad_words(request: TextRequest, model: ServedModel) -> tuple[tuple[int, ...], ...]:
    check_in_vocabulary(max(request.bad_words_token_ids, default=0), model, "bad_words_token_ids")
    words: list[tuple[int, ...]] = [(token,) for token in request.bad_words_token_ids]
    # A word has different tokens after a space than at the start of a line, so both spellings are banned.
    bare_words = [word.lstrip(" ") for word in request.bad_words if word.strip(" ")]
    spellings = [prefix + word for word in bare_words for prefix in ("", " ")]
    if spellings:
        encoded = model.encode(spellings, add_special_tokens=False)
        words += [tuple(word) for word in encoded if word and max(word) < model.vocab_size]
    distinct = tuple(dict.fromkeys(words))
    total = sum(map(len, distinct))
    if total > MAX_BAD_WORD_TOKENS:
        raise invalid("bad_words", f"their spellings come to {total} tokens, over the limit of {MAX_BAD_WORD_TOKENS}")
    return distinct


def _reasoning(
    request: ChatRequest, model: ServedModel, markup: AnswerMarkup | None, has_grammar: bool
) -> Reasoning | None:
    """Nodes need to know where the reasoning is, in order to limit its length or to start a grammar after it."""
    param = "reasoning_max_tokens"
    limit = request.reasoning_max_tokens
    if limit is None and request.thinking_token_budget >= 0:
        param = "thinking_token_budget"
        limit = request.thinking_token_budget
    if limit is not None and model.reasoning_format is None:
        problem = "this model has no known format of reasoning; leave it out, or set --reasoning-parser"
        raise unsupported(param, problem)
    if limit is None and not has_grammar:
        return None
    reasoning = find_reasoning(model, markup)
    if reasoning is None or limit is None:
        return reasoning
    return replace(reasoning, max_tokens=min(limit, 2**31 - 1))


def find_reasoning(model: ServedModel, markup: AnswerMarkup | None) -> Reasoning | None:
    """Returns the tokens that start and end an answer's reasoning, or None if the answer can have no reasoning."""
    if not markup or not markup.reasoning:
        return None
    start: tuple[int, ...] = ()
    if not markup.reasoning_is_open:
        start = (*_newline_tokens(markup.reasoning_padding, model), *model.marker_tokens(markup.reasoning.start))
    return Reasoning(end=model.marker_tokens(markup.reasoning.end), start=start)


def _newline_tokens(newlines: str, model: ServedModel) -> list[int]:
    """Tokenizes newlines, without the space that SentencePiece puts before a text."""
    tokens = model.encode([newlines], add_special_tokens=False)[0] if newlines else []
    return [token for token in tokens if b"\n" in model.spelling.utf8(token)]
