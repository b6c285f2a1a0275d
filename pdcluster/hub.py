"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdcluster.errors import UserError

log = logging.getLogger(__name__)

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
PREDICTOR_FOLDER = "mtp"  # where a -Paddle checkpoint has its layer for multi-token prediction


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    revision: str  # the hub's commit; empty for a folder

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists() and not required:
            return {}
        try:
            content = json.loads(_read_text(path))
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object")
        return content

    def has_weights(self) -> bool:
        shards = self.read_json("model.safetensors.index.json", required=False).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else {"model.safetensors"}
        return all((self.folder / name).exists() for name in names)

    def read_tokenizer(self) -> str:
        """The text of tokenizer.json, which is made from a SentencePiece model if there is only that."""
        path, pieces = self.folder / "tokenizer.json", self.folder / "tokenizer.model"
        if path.exists():
            return _read_text(path)
        if not pieces.exists():
            raise UserError(f"{path} is missing; a tokenizer in another format must be converted to it first")
        from pdcluster.sentencepiece import convert  # It loads libraries that most commands do without.

        names = ("special_tokens_map.json", "tokenizer_config.json", "added_tokens.json")
        special, settings, added = (self.read_json(name, required=False) for name in names)
        return convert(pieces, special | settings, added)

    def tokenizer_hash(self) -> str:
        """Identifies what token ids mean, whatever the file's spacing and key order."""
        given = (self.folder / "tokenizer.json").exists()
        content = self.read_json("tokenizer.json") if given else json.loads(self.read_tokenizer())
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def find_model(
    model: str, revision: str | None = None, *, weights: bool, predictor: bool = False, progress: bool = False
) -> ModelFiles:
    """Returns the files of `model`, a folder or a hub name, and downloads those that are missing."""
    # Unlike those of `Path`, these calls do not raise for an unknown user, a long name or a closed folder.
    folder = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return ModelFiles(Path(folder).resolve(), "")
    if os.path.exists(folder) or model.startswith(("/", ".", "~")):  # noqa: PTH110
        raise UserError(f"the model {model!r} is not a folder; give the one that has config.json, or a hub name")

    # The hub client takes a while to import, and a folder does not need it.
    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (enable_progress_bars if progress else disable_progress_bars)()
    logging.getLogger("huggingface_hub").handlers.clear()  # Beside ours, its own would print each warning twice.
    if _limit_wait not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_wait)
    if progress or not weights:
        log.info("downloading the weights of %s" if weights else "looking up %s on the hub", model)
    patterns = _TEXT_FILES + (_WEIGHT_FILES if weights else [])
    patterns += [f"{PREDICTOR_FOLDER}/{name}" for name in _WEIGHT_FILES if predictor]
    try:
        snapshot = Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The client lets through the errors of its HTTP library, which varies by version.
        raise UserError(_explain(error, model, revision)) from error
    return ModelFiles(snapshot, snapshot.name)


def drop_partial_downloads() -> None:
    """For a process that exits without waiting for its threads.

    A download's file has a random name, so no later one would resume or remove it, and it can be gigabytes.
    """
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if re.search(r"/blobs/\w+\.\w+\.incomplete$", str(path := descriptor.readlink())):
                path.unlink()


def _limit_wait(request: Any) -> None:
    """The client's look-ups have no timeout, so a firewall that drops packets would hold up even a cached model."""
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT

    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: limit_s or HF_HUB_DOWNLOAD_TIMEOUT for phase, limit_s in limits.items()}


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    """The client's own messages run to paragraphs, and advise on its Python arguments."""
    from huggingface_hub import constants, errors

    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    advice: list[tuple[type[Exception], str]] = [
        (errors.HFValidationError, "is not a folder, or a hub name such as Qwen/Qwen3-8B"),
        (errors.GatedRepoError, "is gated: accept its terms on the hub, and set HF_TOKEN"),
        (
            errors.RepositoryNotFoundError,
            "is not a folder, and the hub has no such model; if private, set HF_TOKEN",
        ),
        (errors.RevisionNotFoundError, f"has no revision {revision!r} on the hub"),
        (errors.OfflineModeIsEnabled, "is not a folder or in the cache, and HF_HUB_OFFLINE forbids its download"),
    ]
    for kind, problem in advice:
        if any(isinstance(each, kind) for each in chain):
            return f"the model {model!r} {problem}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        return f"cannot keep the model {model!r} in {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME elsewhere"
    reason = " ".join(str(chain[-1]).split())[:200] or type(chain[-1]).__name__
    if refusal := next((each.response for each in chain if isinstance(each, errors.HfHubHTTPError)), None):
        reason = f"it answered {refusal.status_code} {refusal.reason_phrase}"
    return f"the model {model!r} is not a folder, and cannot be downloaded from the hub: {reason}"
