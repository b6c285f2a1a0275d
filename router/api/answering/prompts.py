"""Turns a request's prompt or messages into token ids. Every function here blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from pdserve.router.api.answering.media_prompt import NO_MEDIA, PromptMedia, expand_media, has_place_for_each
from pdserve.router.api.answering.messages import count_values, mark_answer_tags, template_messages
from pdserve.router.api.answering.tools import tool_markup
from pdserve.router.api.answering.truncation import Truncation, truncation_for
from pdserve.router.api.errors import ApiError, invalid, too_long, unsupported
from pdserve.router.api.limits import MAX_CHOICE_TOKENS, MAX_PROMPTS, MAX_TEMPLATE_KWARGS_BYTES, MAX_TOKENIZED
from pdserve.router.api.media.loader import LoadedMedia
from pdserve.router.api.media.parts import MediaInput, media_in
from pdserve.router.api.parsing.schema import ChatRequest, CompletionRequest, TextRequest
from pdserve.router.media.medium import Medium
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers import hermes
from pdserve.router.text.parsers.answer_parser import AnswerMarkup
from pdserve.router.text.templates.chat_template import ChatTemplate, RenderError
from pdserve.router.text.templates.media_marks import media_numbers, with_results_media_in_user_turns
from pdserve.router.text.templates.tool_prompt import ToolPrompt, has_calls
from pdserve.router.text.templates.traits import Turn

# A text longer than this has its tokens counted in pieces before it is tokenized whole.
_HUGE_CHARS = 2**20
_PIECE_CHARS = 2**16
_TOKENS_PER_CUT = 64  # Cutting a text in the middle of a word adds far fewer tokens than this.
# The markers of reasoning that end a prompt, and the newlines after them, lie within this many of its last tokens.
_PROMPT_END_TOKENS = 128


class _TemplateRefusalError(ApiError):
    def __init__(self, problem: str) -> None:
        super().__init__(400, f"messages: {problem}", param="messages")


@dataclass(frozen=True, slots=True)
class TokenizedPrompts:
    tokens: list[list[int]]
    markup: AnswerMarkup | None = None  # None if the answers are plain text.
    truncated: frozenset[int] = frozenset()  # The indexes of the prompts that were cut.
    media: PromptMedia = NO_MEDIA  # Only a chat has media, and it has one prompt.


def prompts_for(
    request: TextRequest, model: ServedModel, max_model_len: int | None = None, loaded: LoadedMedia | None = None
) -> TokenizedPrompts:
    """Refuses a huge text that cannot fit into the context. The caller must check the other prompts' lengths."""
    truncation = truncation_for(request, max_model_len)
    if truncation:
        max_model_len = None  # A text that will be cut may be longer than the context.
    if isinstance(request, ChatRequest):
        if request.prompt_token_ids:
            return _chat_prompt_from_ids(request, model, truncation, loaded)
        return _chat_prompt(request, model, max_model_len, truncation, loaded)
    prompts = _completion_prompts(request, model, max_model_len)
    _check_prompts(prompts, model, "prompt")
    if not truncation:
        return TokenizedPrompts(prompts)
    is_text = isinstance(request.prompt[0], str)
    return TokenizedPrompts(
        tokens=[truncation.cut_text(tokens, model) if is_text else truncation.cut(tokens) for tokens in prompts],
        truncated=frozenset(index for index, tokens in enumerate(prompts) if len(tokens) > truncation.max_tokens),
    )


def check_in_vocabulary(largest_id: int, model: ServedModel, param: str) -> None:
    if largest_id >= model.vocab_size:
        raise invalid(param, f"token id {largest_id} is outside the model's vocabulary of {model.vocab_size} tokens")


def _completion_prompts(request: CompletionRequest, model: ServedModel, max_model_len: int | None) -> list[list[int]]:
    items = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    kinds = set(map(type, items))
    if kinds == {int}:
        return [cast(list[int], items)]
    if len(kinds) > 1:
        raise invalid("prompt", "must be a string, or a list of only strings, only token ids or only lists of them")
    if len(items) > MAX_PROMPTS:
        raise invalid("prompt", f"a request takes at most {MAX_PROMPTS} prompts, and this one has {len(items)}")
    if not all(items):
        raise invalid("prompt", "must not be empty")
    if kinds == {list}:
        return cast(list[list[int]], items)
    texts = cast(list[str], items)
    if sum(map(len, texts)) <= _HUGE_CHARS:
        return model.encode(texts, add_special_tokens=request.add_special_tokens)
    prompts: list[list[int]] = []
    # Huge texts are tokenized one at a time, because all at once they could take gigabytes.
    for text in texts:
        refuse_if_far_too_long(text, model, max_model_len, "prompt")
        prompts += model.encode([text], add_special_tokens=request.add_special_tokens)
        if max_model_len and len(prompts[-1]) > max_model_len:
            raise too_long("prompt", max_model_len, f"the prompt has {len(prompts[-1])} tokens")
        if sum(map(len, prompts)) > MAX_CHOICE_TOKENS:
            raise invalid("prompt", f"the prompts of a request may have {MAX_CHOICE_TOKENS} tokens in all")
    return prompts


def _look_up(inputs: list[MediaInput], loaded: LoadedMedia | None) -> list[Medium]:
    if inputs and not loaded:
        article = "an" if inputs[0].kind == "image" else "a"
        raise unsupported(inputs[0].path, f"this model takes text only, and this part is {article} {inputs[0].kind}")
    return [loaded[medium] for medium in inputs] if loaded else []


def _chat_prompt_from_ids(
    request: ChatRequest, model: ServedModel, truncation: Truncation | None, loaded: LoadedMedia | None
) -> TokenizedPrompts:
    """The messages give only the media, for which the ids must have the placeholders."""
    tokens = request.prompt_token_ids
    _check_prompts([tokens], model, "prompt_token_ids")
    if media := _look_up(media_in(request.messages), loaded):
        kept, prompt_media, is_truncated = expand_media(tokens, media, model, truncation)
    else:
        kept = truncation.cut(tokens) if truncation else tokens
        prompt_media = NO_MEDIA
        is_truncated = len(kept) < len(tokens)
    markup = _with_reasoning_after(kept, tool_markup(request, model), model)
    return _chat_result(kept, markup, prompt_media, is_truncated=is_truncated)


def _chat_prompt(
    request: ChatRequest,
    model: ServedModel,
    max_model_len: int | None,
    truncation: Truncation | None,
    loaded: LoadedMedia | None,
) -> TokenizedPrompts:
    if not request.messages:
        raise invalid("messages", "at least one message is required, unless prompt_token_ids is given")
    template = model.tool_template if request.tools else model.chat_template
    if template is None:
        problem = f"the model {model.name!r} has no chat template; use /v1/completions, or start with --chat-template"
        raise invalid("messages", problem)
    markup = tool_markup(request, model)
    turns, inputs = template_messages(request.messages)
    media = _look_up(inputs, loaded)
    mark_answer_tags(turns, model.controls)
    try:
        text, tokens, media = _tokenize_chat(request, turns, media, template, model, max_model_len)
    except _TemplateRefusalError:
        # Many templates show only the text of a tool's result.
        moved = with_results_media_in_user_turns(turns) if media else turns
        if len(moved) == len(turns):
            raise
        text, tokens, media = _tokenize_chat(request, moved, media, template, model, max_model_len)
    # The cut is made between tokens and nothing is tokenized again, so a client's text never becomes a control token.
    if media:
        kept, prompt_media, is_truncated = expand_media(tokens, media, model, truncation)
    else:
        kept = truncation.cut_text(tokens, model) if truncation else tokens
        prompt_media = NO_MEDIA
        is_truncated = len(kept) < len(tokens)
    if is_truncated and request.truncation_side == "right":  # The template's own ending has been cut off.
        markup = _with_reasoning_after(kept, markup, model)
    else:
        continued = turns[-1]["content"] if request.continue_final_message else ""
        markup = _with_reasoning(markup, model, template, prompt_text=text, continued=continued)
    return _chat_result(kept, markup, prompt_media, is_truncated=is_truncated)


def _tokenize_chat(
    request: ChatRequest,
    turns: list[Turn],
    media: list[Medium],
    template: ChatTemplate,
    model: ServedModel,
    max_model_len: int | None,
) -> tuple[str, list[int], list[Medium]]:
    """Returns the template's text, its tokens, and the media in the order of their placeholders."""
    turns, variables = _template_inputs(request, turns, template, model)
    try:
        text = _render(request, turns, variables, template)
    except RenderError as error:
        raise _TemplateRefusalError(f"the model's chat template refused them: {error}") from None
    _refuse_if_far_too_long(text, model.controls.encode, max_model_len, "messages")
    tokens = model.controls.encode(text, add_special_tokens=request.add_special_tokens)
    _check_prompts([tokens], model, "messages")
    if not media or model.media_processor is None:
        return text, tokens, []
    ordered = [media[number] for number in media_numbers(template.reshape(turns))]
    if len(ordered) != len(media) or not has_place_for_each(media, tokens, model.media_processor):
        raise _TemplateRefusalError(
            "the model's chat template leaves out or repeats an image or a video; most show them only in a user's turn"
        )
    return text, tokens, ordered


def _chat_result(
    tokens: list[int], markup: AnswerMarkup, media: PromptMedia, *, is_truncated: bool
) -> TokenizedPrompts:
    return TokenizedPrompts(
        tokens=[tokens],
        markup=markup if markup.tools or markup.reasoning else None,
        truncated=frozenset([0] if is_truncated else []),
        media=media,
    )


def _with_reasoning_after(tokens: list[int], markup: AnswerMarkup, model: ServedModel) -> AnswerMarkup:
    """Like `_with_reasoning`, for a prompt of which only the tokens are known."""
    ending = model.tokenizer.decode(tokens[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
    return _with_reasoning(markup, model, model.chat_template, prompt_text=model.controls.mark(ending), continued="")


def _with_reasoning(
    markup: AnswerMarkup, model: ServedModel, template: ChatTemplate | None, *, prompt_text: str, continued: str
) -> AnswerMarkup:
    """Adds the model's reasoning format to `markup`, unless the prompt leaves nothing for that parser to do.

    `continued` is the content of the message that the answer continues, if it continues one.
    """
    reasoning = model.reasoning_format
    if reasoning is None:
        return markup
    start_mark = model.controls.mark(reasoning.start)
    end_mark = model.controls.mark(reasoning.end)
    if continued:
        is_open = continued.rfind(start_mark) > continued.rfind(end_mark)
        is_closed = not is_open
        padding = ""
    else:
        # A template may open the reasoning, or close it in order to turn it off, or leave the choice to the model.
        stripped = prompt_text.rstrip()
        is_open = stripped.endswith(start_mark)
        # Harmony's closing tag ends any message, and the header of the next one has to be parsed.
        is_closed = stripped.endswith(end_mark) and not reasoning.tags_delimit_turns
        padding = _newlines_before(start_mark, template.traits.answer_start) if template else ""
    if is_closed and not reasoning.wrapper:
        return markup
    return replace(markup, reasoning=reasoning, reasoning_is_open=is_open, reasoning_padding=padding)


def _newlines_before(marker: str, answer: str) -> str:
    """Returns the newlines before `marker` at the start of `answer`. GLM's turns have one, which the model writes."""
    rest = answer.lstrip("\n")
    return answer.removesuffix(rest) if rest.startswith(marker) else ""


def _template_inputs(
    request: ChatRequest, turns: list[Turn], template: ChatTemplate, model: ServedModel
) -> tuple[list[Turn], dict[str, Any]]:
    """Returns the turns and the variables."""
    variables: dict[str, Any] = {}
    if effort := request.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if request.chat_template_kwargs:
        _check_template_kwargs(request.chat_template_kwargs)
        variables |= request.chat_template_kwargs
    tools: list[Turn] = []
    if request.tools:
        count_values([tool.function.parameters for tool in request.tools], "tools")
        tools = list(msgspec.to_builtins(request.tools))
    # Whatever the template has no place for, whether the tools or the earlier calls, is written into the turns as text.
    needs_tools_as_text = bool(tools) and not template.takes_tools
    drops_calls = template.traits.drops_calls_with_tools if tools else template.traits.drops_calls_without_tools
    if needs_tools_as_text or (drops_calls and has_calls(turns)):
        tool_prompt = ToolPrompt(model.tool_format or hermes.TOOLS, model.controls)
        turns = tool_prompt.with_calls_as_text(turns)
        if needs_tools_as_text and request.tool_choice != "none":
            turns = tool_prompt.with_tools_as_text(turns, tools)
    else:
        turns = model.fit_history(turns)
    if tools and template.takes_tools:
        variables["tools"] = tools
    return turns, variables


def _render(request: ChatRequest, turns: list[Turn], variables: dict[str, Any], template: ChatTemplate) -> str:
    if not request.continue_final_message:
        return template.render(turns, add_generation_prompt=request.add_generation_prompt, variables=variables)
    text = template.render_continued(turns, variables=variables)
    if text is None:
        raise invalid("continue_final_message", "the model's chat template leaves the last message out")
    return text


def _check_template_kwargs(variables: dict[str, Any]) -> None:
    count_values(variables, "chat_template_kwargs")
    # A template that expects a list goes through a string character by character.
    if len(msgspec.json.encode(variables)) > MAX_TEMPLATE_KWARGS_BYTES:
        raise invalid("chat_template_kwargs", f"is over the limit of {MAX_TEMPLATE_KWARGS_BYTES} bytes")


def refuse_if_far_too_long(text: str, model: ServedModel, max_model_len: int | None, param: str) -> None:
    def encode(piece: str) -> list[int]:
        return model.encode([piece], add_special_tokens=False)[0]

    _refuse_if_far_too_long(text, encode, max_model_len, param)


def _refuse_if_far_too_long(
    text: str, encode: Callable[[str], list[int]], max_model_len: int | None, param: str
) -> None:
    """Tokenizing megabytes takes seconds and a gigabyte, so a huge text is first counted piece by piece."""
    if len(text) <= _HUGE_CHARS:
        return
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        count += len(encode(text[start : start + _PIECE_CHARS])) - _TOKENS_PER_CUT
        if max_model_len and count > max_model_len:
            raise too_long(param, max_model_len, f"the prompt has more than {count} tokens")
        if not max_model_len and count > MAX_TOKENIZED:
            raise invalid(param, f"comes to more than {MAX_TOKENIZED} tokens, the most that are made at once")


def _check_prompts(prompts: list[list[int]], model: ServedModel, param: str) -> None:
    for prompt in prompts:
        if not prompt:
            raise invalid(param, "must come to at least one token")
        # Tokenized text is checked too, because a tokenizer may have added tokens that have no embedding row.
        check_in_vocabulary(max(prompt), model, param)
