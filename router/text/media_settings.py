"""Parses the values of --limit-mm-per-prompt and --mm-processor-kwargs."""

import json
from typing import Any

from pdserve.common.errors import UserError

DEFAULT_MEDIA_LIMITS = {"image": 100, "video": 4}


def parse_media_limits(setting: str | None) -> dict[str, int]:
    """Takes JSON, in which a count may be an object with a `count`, or vLLM's older form image=2,video=1."""
    error = UserError('--limit-mm-per-prompt must give counts for image and video, as in {"image": 8, "video": 0}')
    if setting is None:
        return dict(DEFAULT_MEDIA_LIMITS)
    if setting.lstrip().startswith("{"):
        given = _parse_object("--limit-mm-per-prompt", setting)
    else:
        given = {kind.strip(): count for kind, _, count in (pair.partition("=") for pair in setting.split(","))}
    limits = dict(DEFAULT_MEDIA_LIMITS)
    for name, value in given.items():
        kind, _, member = name.partition(".")
        if kind not in (*limits, "audio"):
            raise error
        # An object's other members only tell vLLM what to profile with, and no model here takes audio.
        if kind == "audio" or member not in ("", "count"):
            continue
        count = str(value.get("count", limits[kind]) if isinstance(value, dict) else value).strip()
        if not (count.isascii() and count.isdecimal() and len(count) < 10):
            raise error
        limits[kind] = int(count)
    return limits


def parse_processor_options(setting: str | None) -> dict[str, Any]:
    return _parse_object("--mm-processor-kwargs", setting) if setting else {}


def _parse_object(flag: str, setting: str) -> dict[str, Any]:
    try:
        parsed = json.loads(setting)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{flag} must be a JSON object")
    return parsed
