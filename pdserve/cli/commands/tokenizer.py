"""`pdctl tokenizer`: encodes, decodes and describes with a model's tokenizer. It needs no cluster and no weights."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pdserve.cli.terminal import print_model_text, require_text
from pdserve.common.errors import UserError
from pdserve.common.settings import DEFAULT_MODEL, ModelSettings

if TYPE_CHECKING:
    from pdserve.router.text.model import ServedModel

_TOKEN_ID = re.compile(r"[0-9]{1,9}")


def tokenizer(
    model: Annotated[
        str,
        Option(
            "--model",
            "--model-name-or-path",
            "--model_name_or_path",
            "-m",
            envvar="PDCTL_MODEL",
            help="A Hugging Face name or a folder.",
        ),
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, Option(envvar="PDCTL_REVISION", help="The branch, tag or commit on the hub.")
    ] = None,
    encode: Annotated[str | None, Option("--encode", "-e", help="Print the token ids of this text.")] = None,
    add_special_tokens: Annotated[bool, Option(help="Let --encode add tokens such as BOS, as a prompt does.")] = True,
    decode: Annotated[str | None, Option("--decode", "-d", help="Print the text of ids such as 1,2 or [1, 2].")] = None,
    vocab_size: Annotated[bool, Option("--vocab-size", "-vs", help="Print the number of tokens.")] = False,
    info: Annotated[bool, Option("--info", "-i", help="Describe the tokenizer, as JSON.")] = False,
    vocab_export: Annotated[
        Path | None, Option("--vocab-export", "-ve", help="Write the vocabulary to this .json or text file.")
    ] = None,
) -> None:
    """Encode or decode with a model's tokenizer, or describe it. This needs no running cluster."""
    if encode is None and decode is None and not (vocab_size or info or vocab_export):
        raise UserError("give --encode, --decode, --vocab-size, --info or --vocab-export")
    require_text(encode or "", "--encode")
    token_ids = None if decode is None else _parse_token_ids(decode)
    served = _load(ModelSettings(model=model, revision=revision))

    if encode is not None:
        print(served.encode([encode], add_special_tokens=add_special_tokens)[0])
    if token_ids is not None:
        print_model_text(_decode(served, token_ids) + "\n")
    if vocab_size:
        print(served.tokenizer.get_vocab_size())
    if info:
        print(json.dumps(_describe(served), indent=2))
    if vocab_export:
        _export_vocabulary(served, vocab_export)


def _load(settings: ModelSettings) -> "ServedModel":
    """Loads the model as a router does, so that the ids are those of its /tokenize."""
    from pdserve.common.hub.download import find_model
    from pdserve.router.text.model import ServedModel

    name = settings.model or DEFAULT_MODEL
    return ServedModel.load(find_model(name, settings.revision, weights=False), name, settings)


def _parse_token_ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for word in words:
        if not _TOKEN_ID.fullmatch(word):
            raise UserError(f"--decode takes token ids, such as 1,2,3 or [1, 2, 3], and {word[:40]!r} is not one")
    return [int(word) for word in words]


def _decode(served: "ServedModel", token_ids: list[int]) -> str:
    for token_id in token_ids:
        if served.tokenizer.id_to_token(token_id) is None:  # The library would leave it out in silence.
            raise UserError(f"--decode: the tokenizer has no token {token_id}")
    text: str = served.tokenizer.decode(token_ids, skip_special_tokens=False)
    return text


def _describe(served: "ServedModel") -> dict[str, object]:
    special_ids = sorted(served.special_token_ids)
    return {
        "model_name": served.name,
        "tokenizer_type": type(served.tokenizer.model).__name__,
        "vocab_size": served.tokenizer.get_vocab_size(),
        "embedding_rows": served.vocab_size,
        "eos_token_ids": sorted(served.eos_token_ids),
        "special_tokens": {served.tokenizer.id_to_token(token_id): token_id for token_id in special_ids},
        "has_chat_template": served.chat_template is not None,
    }


def _export_vocabulary(served: "ServedModel", path: Path) -> None:
    vocabulary = dict(sorted(served.tokenizer.get_vocab().items(), key=lambda entry: entry[1]))
    if path.suffix.lower() == ".json":
        text = json.dumps(vocabulary, ensure_ascii=False, indent=2) + "\n"
    else:
        text = "".join(f"{token_id}\t{token!r}\n" for token, token_id in vocabulary.items())
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the vocabulary to {path}: {error.strerror}") from error
