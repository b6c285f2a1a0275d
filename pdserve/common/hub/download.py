"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import errno
import glob
import hashlib
import io
import json
import logging
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pdserve.common.errors import UserError
from pdserve.common.identity import identify

log = logging.getLogger(__name__)

PREDICTOR_FOLDER = "mtp"  # where a -Paddle checkpoint has its layer for multi-token prediction
MAX_TEXT_FILE_BYTES = 256 << 20  # The largest published tokenizers and indexes have about 35 MB.
FONT_FILE = "Roboto-Regular.ttf"  # ERNIE-4.5-VL writes the time on a video's frames with it.

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# With the tokenizer, these decide what a router makes of a request.
_PROMPT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    FONT_FILE,
]
_TEXT_FILES = [*_PROMPT_FILES, "tokenizer.json", "tokenizer.model", "tiktoken.model", "hf_quant_config.json", _INDEX]


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder. Every file but the weights is read once, when this is made.

    Child processes are handed the whole object, so one that starts later sees what the first saw.
    """

    folder: Path
    revision: str  # the hub's commit; empty for a folder
    contents: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.contents:
            for name in _TEXT_FILES:
                content = _read_file(self.folder / name)
                if content is not None:
                    self.contents[name] = content

    def read_text(self, name: str) -> str | None:
        """Returns None if the model has no such file."""
        assert name in _TEXT_FILES, f"{name} is not among the files that are read"
        if name not in self.contents:
            return None
        try:
            # The wrapper turns CRLF into LF, as opening the file would.
            return io.TextIOWrapper(io.BytesIO(self.contents[name]), encoding="utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise UserError(f"{self.folder / name} is not valid UTF-8: {error}") from error

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        text = self.read_text(name)
        if text is None:
            if required:
                raise UserError(f"cannot read {path}: {os.strerror(errno.ENOENT)}")
            return {}
        try:
            content = json.loads(text)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object")
        return content

    def weight_index(self) -> dict[str, str]:
        """Maps each tensor to its file, relative to the folder. The map is empty for a model that has no index."""
        index = self.read_json(_INDEX, required=False).get("weight_map")
        if not isinstance(index, dict):
            return {}
        index = {tensor: str(name) for tensor, name in index.items()}
        paths = {name: PurePosixPath(name) for name in set(index.values())}
        for name, path in paths.items():
            if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
                raise UserError(f"{self.folder / _INDEX} names {name[:200]!r}, which is not a file inside its folder")
        return {tensor: str(paths[name]) for tensor, name in index.items()}

    def weight_files(self) -> list[Path]:
        """The files need not exist. A single file wins over an index, which quantizers often leave behind."""
        if (self.folder / _SINGLE_FILE).exists():
            return [self.folder / _SINGLE_FILE]
        return [self.folder / name for name in sorted(set(self.weight_index().values()))]

    def has_weights(self) -> bool:
        paths = self.weight_files()
        return bool(paths) and all(path.exists() for path in paths)

    def read_tokenizer(self) -> str:
        """The text of tokenizer.json, which is made from a SentencePiece or tiktoken model if there is only that."""
        text = self.read_text("tokenizer.json")
        if text is not None:
            return text
        from pdserve.common.hub import sentencepiece, tiktoken  # They load libraries that most commands do without.

        tokenizer_config = self.read_json("tokenizer_config.json", required=False)
        if "tokenizer.model" not in self.contents:
            if "tiktoken.model" in self.contents:
                return tiktoken.convert(
                    self.contents["tiktoken.model"], self.folder / "tiktoken.model", tokenizer_config
                )
            path = self.folder / "tokenizer.json"
            raise UserError(f"{path} is missing; a tokenizer in another format must be converted to it first")
        special_tokens = self.read_json("special_tokens_map.json", required=False)
        return sentencepiece.convert(
            content=self.contents["tokenizer.model"],
            path=self.folder / "tokenizer.model",
            settings=special_tokens | tokenizer_config,
            added_ids=self.read_json("added_tokens.json", required=False),
        )

    def tokenizer_hash(self) -> str:
        """Identifies what token ids mean, whatever the file's spacing and key order."""
        if "tokenizer.json" in self.contents:
            content = self.read_json("tokenizer.json")
        else:
            content = json.loads(self.read_tokenizer())
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def config_hash(self) -> str:
        """Identifies config.json, whatever its spacing and key order."""
        return identify("config.json", self.read_json("config.json"))

    def prompt_files_hash(self) -> str:
        """Identifies the chat templates, the special tokens, the sampling defaults and the preprocessing of media."""
        names = self.contents.keys() & _PROMPT_FILES
        return identify("prompt files", {name: hashlib.sha256(self.contents[name]).hexdigest() for name in names})


def _read_file(path: Path) -> bytes | None:
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_TEXT_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def find_model(
    model: str, revision: str | None = None, *, weights: bool, predictor: bool = False, progress: bool = False
) -> ModelFiles:
    """Returns the files of `model`, a folder or a hub name, and downloads those that are missing.

    With `predictor`, the weights include those in the folder for multi-token prediction.
    """
    # Unlike those of `Path`, these calls do not raise for an unknown user, a long name or a closed folder.
    folder = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return ModelFiles(Path(folder).resolve(), revision="")
    if os.path.exists(folder) or model.startswith(("/", ".", "~")):  # noqa: PTH110
        raise UserError(f"the model {model!r} is not a folder; give the one that has config.json, or a hub name")

    _prepare_client(progress=progress)
    if not weights:
        log.info("looking up %s on the hub", model)
    snapshot = Path(_download(model, revision, [*_TEXT_FILES, f"{PREDICTOR_FOLDER}/{_INDEX}"]))
    files = ModelFiles(snapshot, revision=snapshot.name)
    if weights:
        parts = [files]
        if predictor:
            mtp_files = ModelFiles(snapshot / PREDICTOR_FOLDER, files.revision)
            if files.weight_index() or mtp_files.weight_index():
                parts.append(mtp_files)
            else:  # The model's single file may hold the layer itself, so the folder is optional.
                _download(model, files.revision, [f"{PREDICTOR_FOLDER}/{_SINGLE_FILE}"])
        if missing := [part for part in parts if not part.has_weights()]:
            _download_weights(model, files, missing)
    return files


def _download_weights(model: str, files: ModelFiles, parts: list[ModelFiles]) -> None:
    """Fetches what each part's index names, from the index's own commit.

    It first checks that the hub has all of those files, and that the disk has room for them.
    """
    wanted = {}
    for part in parts:
        subfolder = part.folder.relative_to(files.folder)
        single = str(subfolder / _SINGLE_FILE)
        shards = sorted({str(subfolder / name) for name in part.weight_index().values()})
        offered = {file.filename: file for file in _download(model, files.revision, [single, *shards], dry_run=True)}
        if single not in offered and not shards:
            raise UserError(f"the model {model!r} has neither {single} nor an index of safetensors shards")
        names = [single] if single in offered else shards
        for name in names:
            if name not in offered:
                raise UserError(f"the index of the model {model!r} names {name!r}, which the hub does not have")
            wanted[name] = offered[name]
    size_bytes = sum(file.file_size for file in wanted.values() if file.will_download)
    _require_disk_space(model, files.folder, size_bytes)
    log.info("downloading the weights of %s, %.1f GB", model, size_bytes / 1e9)
    _download(model, files.revision, list(wanted))


def _require_disk_space(model: str, snapshot: Path, size_bytes: int) -> None:
    disk = shutil.disk_usage(snapshot)
    # Another node that shares the cache may be partway through the same files.
    for partial in snapshot.parent.parent.glob("blobs/*.incomplete"):
        with contextlib.suppress(FileNotFoundError):
            size_bytes -= partial.stat().st_size
    if disk.total and size_bytes > disk.free:  # Some network file systems report no size at all.
        raise UserError(
            f"the model {model!r} needs {size_bytes / 1e9:,.1f} GB more in {snapshot.parents[2]}, and "
            f"{disk.free / 1e9:,.1f} GB is free; make room, or set HF_HOME elsewhere"
        )


def _download(model: str, revision: str | None, names: list[str], *, dry_run: bool = False) -> Any:
    """Returns the snapshot's folder or, from a dry run, what the hub says of each file that it has."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in names]
    try:
        return snapshot_download(model, revision=revision, allow_patterns=patterns, dry_run=dry_run)
    except Exception as error:  # The client lets through the errors of its HTTP library, which varies by version.
        raise UserError(_explain(error, model, revision)) from error


def _prepare_client(*, progress: bool) -> None:
    # The hub client takes a while to import, and a folder does not need it.
    from huggingface_hub import get_session
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        if progress:
            enable_progress_bars()
        else:
            disable_progress_bars()
    # With the client's own handler beside ours, each of its warnings would be printed twice.
    logging.getLogger("huggingface_hub").handlers.clear()
    request_hooks = get_session().event_hooks["request"]
    if _add_timeout not in request_hooks:
        request_hooks.append(_add_timeout)


def drop_partial_downloads() -> None:
    """Removes the files that this process is downloading. Call it before an exit that does not wait for threads.

    A download's file has a random name, so no later download would resume or remove it, and it can be gigabytes.
    """
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            path = descriptor.readlink()
            if re.search(r"/blobs/\w+\.\w+\.incomplete$", str(path)):
                path.unlink()


def _add_timeout(request: Any) -> None:
    """The client's look-ups have no timeout, so a firewall that drops packets would hold up even a cached model."""
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT

    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: limit_s or HF_HUB_DOWNLOAD_TIMEOUT for phase, limit_s in limits.items()}


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    """Says in one line why a download failed. The client's own messages are long, and advise on Python arguments."""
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
        if any(isinstance(cause, kind) for cause in chain):
            return f"the model {model!r} {problem}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        return f"cannot keep the model {model!r} in {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME elsewhere"
    reason = " ".join(str(chain[-1]).split())[:200] or type(chain[-1]).__name__
    responses = [cause.response for cause in chain if isinstance(cause, errors.HfHubHTTPError)]
    if responses:
        reason = f"it answered {responses[0].status_code} {responses[0].reason_phrase}"
    return f"the model {model!r} is not a folder, and cannot be downloaded from the hub: {reason}"
