"""All that the router knows of the model: its name, vocabulary, tokenizer, chat template, formats and defaults."""

from dataclasses import dataclass, field
from typing import Any, Self

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import DEFAULT_MODEL, ModelSettings
from pdserve.router.text.defaults import SamplingDefaults, read_defaults
from pdserve.router.text.output.spelling import Spelling
from pdserve.router.text.parsers import ANSWER_TAGS, REASONING_FORMATS, TOOL_FORMATS, choose_format, hermes
from pdserve.router.text.parsers.base import ReasoningFormat, ToolFormat
from pdserve.router.text.templates.chat_template import ChatTemplate, find_template_source, given_template_source
from pdserve.router.text.templates.control_tokens import ControlTokens


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: str  # its name on the hub, or its folder
    tokenizer_hash: str
    vocab_size: int  # the engine's embedding rows; the tokenizer may have fewer tokens, or more
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    controls: ControlTokens  # tokenizes what the templates write
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None  # for requests with tools; few models have one apart
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    defaults: SamplingDefaults
    spelling: Spelling
    special_token_ids: frozenset[int]
    unused_token_ids: frozenset[int]  # embedding rows that the tokenizer has no token for
    plain_token_id: int | None  # any token that is only letters or digits
    # Each token's own text, as it is first needed. None unless that text is the same behind any other token.
    pieces: list[str | None] | None
    key: str = ""  # tells apart the models of a router that follows its nodes
    _hidden: dict[tuple[bool, tuple[str, ...]], frozenset[int]] = field(default_factory=dict)

    @classmethod
    def load(cls, files: ModelFiles, name: str, settings: ModelSettings | None = None) -> Self:
        """Blocks while it reads the files. Raises `UserError`."""
        settings = settings or ModelSettings()
        tokenizer = _load_tokenizer(files)
        config = files.read_json("config.json")
        vocab_size = config.get("vocab_size")
        if type(vocab_size) is not int or vocab_size < 1:
            raise UserError(f"vocab_size in {files.folder / 'config.json'} must be a positive integer")

        special_tokens = _read_special_tokens(files)
        eos_ids = _eos_ids(config) | _eos_ids(files.read_json("generation_config.json", required=False))
        if "eos_token" in special_tokens and (eos_id := tokenizer.token_to_id(special_tokens["eos_token"])) is not None:
            eos_ids.add(eos_id)
        eos_token_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)

        source, tool_source = _template_sources(files, settings)
        controls = ControlTokens(tokenizer, [source or "", tool_source or "", *special_tokens.values(), *ANSWER_TAGS])
        chat_template = _compile_template(source, special_tokens, controls)
        tool_template = _compile_template(tool_source, special_tokens, controls) or chat_template
        tool_format, reasoning_format = _formats(settings, tool_template)
        plain_token_id = next((i for i in range(vocab_size) if tokenizer.decode([i]).isalnum()), None)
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
            unused_token_ids=frozenset(i for i in range(vocab_size) if tokenizer.id_to_token(i) is None),
            plain_token_id=plain_token_id,
            pieces=[None] * vocab_size if isinstance(tokenizer.decoder, ByteLevel) else None,
        )

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        # Unlike `encode`, the batch calls release the GIL. The fast one leaves out offsets.
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def marker_tokens(self, marker: str) -> tuple[int, ...]:
        token = self.tokenizer.token_to_id(marker)
        return tuple(self.encode([marker], add_special_tokens=False)[0]) if token is None else (token,)

    def hidden_token_ids(self, *, skip_special_tokens: bool, keep: tuple[str, ...] = ()) -> frozenset[int]:
        """The tokens that add no text to an answer. `keep` names special tokens that a parser must see."""
        key = skip_special_tokens, keep
        if key not in self._hidden:  # Streams share the set, which can be large.
            skipped = self.special_token_ids.difference(map(self.tokenizer.token_to_id, keep))
            self._hidden[key] = self.eos_token_ids.union(self.unused_token_ids, skipped if skip_special_tokens else ())
        return self._hidden[key]


def check_settings(settings: ModelSettings) -> None:
    """Raises `UserError` for what can be found wrong before the model's files are at hand."""
    source = settings.chat_template and given_template_source(settings.chat_template)
    _formats(settings, ChatTemplate(source, {}) if source else None)


def _template_sources(files: ModelFiles, settings: ModelSettings) -> tuple[str | None, str | None]:
    """The default template, and the one for requests with tools if there is one apart."""
    if settings.chat_template:
        return given_template_source(settings.chat_template), None
    return find_template_source(files), find_template_source(files, "tool_use")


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


def _formats(
    settings: ModelSettings, template: ChatTemplate | None
) -> tuple[ToolFormat | None, ReasoningFormat | None]:
    source = template.source if template else ""
    tools = choose_format(TOOL_FORMATS, settings.tool_call_parser, source, "--tool-call-parser")
    if settings.tool_call_parser == "auto" and template and not template.takes_tools:
        tools = tools or hermes.TOOLS  # We write the prompt for the tools then, so the format is ours to pick.
    return tools, choose_format(REASONING_FORMATS, settings.reasoning_parser, source, "--reasoning-parser")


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
    """Returns `bos_token` and its like, by the names that templates use."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in files.read_json(name, required=False).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def _eos_ids(config: dict[str, Any]) -> set[int]:
    value = config.get("eos_token_id")
    return {token for token in (value if isinstance(value, list) else [value]) if type(token) is int}
