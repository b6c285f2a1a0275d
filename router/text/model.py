"""What the router knows about the model: its name, vocabulary, tokenizer, chat template, parsers and defaults."""

from dataclasses import dataclass, field
from typing import Any, Self

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.hub.multimodal import flatten_config
from pdserve.common.settings import DEFAULT_MODEL, ModelSettings
from pdserve.router.media.processor import MediaProcessor
from pdserve.router.text.defaults import SamplingDefaults, read_defaults
from pdserve.router.text.media_settings import parse_media_limits, parse_processor_options
from pdserve.router.text.output.spelling import Spelling
from pdserve.router.text.parsers import ANSWER_TAGS, REASONING_FORMATS, TOOL_FORMATS, choose_format, hermes
from pdserve.router.text.parsers.base import ReasoningFormat, ToolFormat, Turns
from pdserve.router.text.templates.chat_template import ChatTemplate, find_template_source, given_template_source
from pdserve.router.text.templates.control_tokens import ControlTokens


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: str  # The model's name on the hub, or its folder.
    tokenizer_hash: str
    vocab_size: int  # The number of embedding rows. The tokenizer may have fewer tokens, or more.
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    controls: ControlTokens  # Tokenizes what the chat templates write.
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None  # For requests with tools. In most models this is `chat_template`.
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    defaults: SamplingDefaults
    spelling: Spelling
    special_token_ids: frozenset[int]
    unused_token_ids: frozenset[int]  # The embedding rows for which the tokenizer has no token.
    plain_token_id: int | None  # Any token that consists only of letters or digits.
    # A cache of each token's text, filled on first use. It is None if a token's text can depend on the token before it.
    # The garbage collector skips a dict of strings, whereas a list of this size would stall each full collection.
    token_texts: dict[int, str] | None
    media_processor: MediaProcessor | None  # None if the model is served as a text model.
    media_limits: dict[str, int]  # The most of each kind in one prompt.
    aliases: tuple[str, ...] = ()  # Requests may give these names too. Answers and metrics have only `name`.
    key: str = ""  # Tells models apart in a router that takes its model from its nodes.
    _hidden_ids_cache: dict[tuple[bool, tuple[str, ...]], frozenset[int]] = field(default_factory=dict)

    @classmethod
    def load(cls, files: ModelFiles, name: str, settings: ModelSettings | None = None) -> Self:
        """Reads the model's files, and blocks while it does. Raises `UserError` if a file or a setting is wrong."""
        settings = settings or ModelSettings()
        tokenizer = _load_tokenizer(files)
        config = flatten_config(files.read_json("config.json"))
        vocab_size = config.get("vocab_size")
        if type(vocab_size) is not int or vocab_size < 1:
            raise UserError(f"vocab_size in {files.folder / 'config.json'} must be a positive integer")

        special_tokens = _read_special_tokens(files)
        generation_config = files.read_json("generation_config.json", required=False)
        eos_ids = _eos_ids(config) | _eos_ids(generation_config)
        if "eos_token" in special_tokens:
            tokenizer_eos_id = tokenizer.token_to_id(special_tokens["eos_token"])
            if tokenizer_eos_id is not None:
                eos_ids.add(tokenizer_eos_id)

        media_limits = parse_media_limits(settings.limit_mm_per_prompt)
        media_processor = None
        if any(media_limits.values()):
            options = parse_processor_options(settings.mm_processor_kwargs)
            media_processor = MediaProcessor.load(files, tokenizer, options)

        source, tool_source = (
            _with_placeholder_tokens(text, media_processor, tokenizer) for text in _template_sources(files, settings)
        )
        trusted_texts = [source or "", tool_source or "", *special_tokens.values(), *ANSWER_TAGS]
        controls = ControlTokens(tokenizer, trusted_texts)
        chat_template = _compile_template(source, special_tokens, controls)
        tool_template = _compile_template(tool_source, special_tokens, controls) or chat_template
        tool_format, reasoning_format = _choose_formats(settings, tool_template, tokenizer)
        if tool_format and tool_format.stop_tag:
            stop_tag_id = tokenizer.token_to_id(tool_format.stop_tag)
            if stop_tag_id is not None:
                eos_ids.add(stop_tag_id)
        eos_token_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        plain_token_id = next((token for token in range(vocab_size) if tokenizer.decode([token]).isalnum()), None)
        added_tokens = tokenizer.get_added_tokens_decoder()
        return cls(
            name=name,
            source=settings.model or DEFAULT_MODEL,
            tokenizer_hash=files.tokenizer_hash(),
            vocab_size=vocab_size,
            eos_token_ids=eos_token_ids,
            tokenizer=tokenizer,
            controls=controls,
            chat_template=chat_template,
            tool_template=tool_template,
            tool_format=tool_format,
            reasoning_format=reasoning_format,
            defaults=read_defaults(files) if settings.generation_config == "auto" else SamplingDefaults(),
            spelling=Spelling(tokenizer, plain_token_id),
            special_token_ids=frozenset(token for token, added in added_tokens.items() if added.special),
            unused_token_ids=frozenset(token for token in range(vocab_size) if tokenizer.id_to_token(token) is None),
            plain_token_id=plain_token_id,
            token_texts={} if isinstance(tokenizer.decoder, ByteLevel) else None,
            media_processor=media_processor,
            media_limits=media_limits,
        )

    @property
    def takes_media(self) -> bool:
        return self.media_processor is not None and any(self.media_limits[kind] for kind in self.media_processor.kinds)

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        # The tokenizer's batch calls release the GIL, which its `encode` does not. The fast one computes no offsets.
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def fit_history(self, turns: Turns) -> Turns:
        """Rewrites a conversation's earlier calls and their results as the model's template needs them."""
        fit = self.tool_format.fit_history if self.tool_format else None
        return fit(turns) if fit else turns

    def marker_tokens(self, marker: str) -> tuple[int, ...]:
        """Returns the marker's own token if the tokenizer has one, and otherwise the tokens of its text."""
        token = self.tokenizer.token_to_id(marker)
        if token is not None:
            return (token,)
        return tuple(self.encode([marker], add_special_tokens=False)[0])

    def hidden_token_ids(self, *, skip_special_tokens: bool, keep: tuple[str, ...] = ()) -> frozenset[int]:
        """Returns the tokens that add no text to an answer. `keep` names special tokens that a parser must see."""
        # The set can be large, so streams share it.
        cache_key = (skip_special_tokens, keep)
        if cache_key not in self._hidden_ids_cache:
            hidden = self.eos_token_ids | self.unused_token_ids
            if skip_special_tokens:
                hidden |= self.special_token_ids.difference(map(self.tokenizer.token_to_id, keep))
            self._hidden_ids_cache[cache_key] = hidden
        return self._hidden_ids_cache[cache_key]


def check_settings(settings: ModelSettings) -> None:
    """Raises `UserError` for the mistakes in the settings that can be found without the model's files."""
    source = settings.chat_template and given_template_source(settings.chat_template)
    _choose_formats(settings, ChatTemplate(source, {}) if source else None)
    parse_media_limits(settings.limit_mm_per_prompt)
    parse_processor_options(settings.mm_processor_kwargs)


def _template_sources(files: ModelFiles, settings: ModelSettings) -> tuple[str | None, str | None]:
    """Returns the default template, and the template for requests with tools if the model has a separate one."""
    if settings.chat_template:
        return given_template_source(settings.chat_template), None
    return find_template_source(files), find_template_source(files, "tool_use")


def _with_placeholder_tokens(source: str | None, processor: MediaProcessor | None, tokenizer: Tokenizer) -> str | None:
    """Some templates write a text for a medium, which the model's own processor would replace with the token."""
    if not source or processor is None:
        return source
    for alias, kind in processor.template_aliases.items():
        if kind in processor.kinds and (spelling := tokenizer.id_to_token(processor.placeholders[kind])):
            source = source.replace(alias, spelling)
    return source


def _compile_template(
    source: str | None, special_tokens: dict[str, str], controls: ControlTokens
) -> ChatTemplate | None:
    if not source:
        return None
    template = ChatTemplate(source, special_tokens, controls)
    # A control token that the template pieces together has no mark, and would reach the model as text.
    for sample in template.traits.samples:
        if spelling := controls.find_unmarked(sample):
            raise UserError(
                f"the chat template builds the token {spelling!r} from pieces, so it cannot be told from a client's "
                "text; give --chat-template a copy that spells the token whole"
            )
    return template


def _choose_formats(
    settings: ModelSettings, template: ChatTemplate | None, tokenizer: Tokenizer | None = None
) -> tuple[ToolFormat | None, ReasoningFormat | None]:
    source = template.source if template else ""
    tools = choose_format(TOOL_FORMATS, settings.tool_call_parser, source, "--tool-call-parser")
    if settings.tool_call_parser == "auto" and template and not template.takes_tools:
        # The router writes the prompt about the tools for such a template, so it can also pick the format.
        # DeepSeek-R1's distillations have its template, but neither its tags as tokens nor its training on them.
        has_tokens = tools and tokenizer and tokenizer.token_to_id(tools.markers[0]) is not None
        tools = tools if has_tokens else hermes.TOOLS
    reasoning = choose_format(REASONING_FORMATS, settings.reasoning_parser, source, "--reasoning-parser")
    return tools, reasoning


def _load_tokenizer(files: ModelFiles) -> Tokenizer:
    text = files.read_tokenizer()
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"cannot load the tokenizer in {files.folder}: {error}") from error
    # Some files keep the settings of the training run, which would silently cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_special_tokens(files: ModelFiles) -> dict[str, str]:
    """Returns special tokens such as `bos_token`, by the names that templates use for them."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in files.read_json(name, required=False).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def _eos_ids(config: dict[str, Any]) -> set[int]:
    value = config.get("eos_token_id")
    candidates = value if isinstance(value, list) else [value]
    return {token for token in candidates if type(token) is int}
