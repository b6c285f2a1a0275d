"""All that the router knows of the model: its name, vocabulary, tokenizer and chat template."""

from dataclasses import dataclass
from typing import Any, Self

from tokenizers import Tokenizer

from pdcluster.errors import UserError
from pdcluster.hub import ModelFiles
from router.text.template import ChatTemplate, find_template_source


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer_hash: str
    vocab_size: int  # the engine's embedding rows; the tokenizer may have fewer tokens, or more
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    special_token_ids: frozenset[int]
    textless_token_ids: frozenset[int]  # never shown: EOS, and embedding rows that the tokenizer has no token for
    plain_token_id: int | None  # any token that is only letters or digits
    key: str = ""  # tells apart the models of a router that follows its nodes

    @classmethod
    def load(cls, files: ModelFiles, name: str) -> Self:
        """Blocks while it reads the files. Raises `UserError`."""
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

        source = find_template_source(files)
        added_tokens = tokenizer.get_added_tokens_decoder()
        return cls(
            name=name,
            tokenizer_hash=files.tokenizer_hash(),
            vocab_size=vocab_size,
            eos_token_ids=eos_token_ids,
            tokenizer=tokenizer,
            chat_template=ChatTemplate(source, special_tokens) if source else None,
            special_token_ids=frozenset(token for token, added in added_tokens.items() if added.special),
            textless_token_ids=eos_token_ids | {i for i in range(vocab_size) if tokenizer.id_to_token(i) is None},
            plain_token_id=next((i for i in range(vocab_size) if tokenizer.decode([i]).isalnum()), None),
        )

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        # Unlike `encode`, the batch calls release the GIL. The fast one leaves out offsets.
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]


def _load_tokenizer(files: ModelFiles) -> Tokenizer:
    path = files.folder / "tokenizer.json"
    if not path.exists():
        raise UserError(f"{path} is missing; a tokenizer in another format must be converted to it first")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"cannot load the tokenizer {path}: {error}") from error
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
