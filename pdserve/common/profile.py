"""A node's measured speed and size, as `pdctl fit` stores it. The simulator and the sim backend use it."""

import json
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.steptime import Work

FORMAT_VERSION = 1
DEFAULT_PROFILE = "h100-qwen3-8b"
_SHIPPED = Path(__file__).with_name("profiles")

Count = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int
    description: str
    gpus_per_node: Count
    kv_tokens: Count
    kv_token_bytes: Count
    max_model_len: Count
    max_step_tokens: Count
    max_num_seqs: Count
    steps_in_flight: Annotated[int, msgspec.Meta(ge=1, le=2)]
    startup_s: Seconds
    # A step's time is read off this curve by its tokens. Each of its keys, pairs and sequences then adds its own cost.
    curve_tokens: list[Count]
    curve_s: list[Seconds]
    key_s: Seconds
    pair_s: Seconds
    sequence_s: Seconds

    def __post_init__(self) -> None:
        if len(self.curve_tokens) != len(self.curve_s) or len(self.curve_tokens) < 2:
            raise ValueError("curve_tokens and curve_s need the same number of points, and at least two")
        if self.curve_tokens[0] != 1 or any(left >= right for left, right in pairwise(self.curve_tokens)):
            raise ValueError("curve_tokens must rise from 1")
        if not self.curve_s[0] or any(left > right for left, right in pairwise(self.curve_s)):
            raise ValueError("curve_s must start above 0 and never fall")

    def step_s(self, work: Work) -> float:
        tokens, keys, pairs, sequences = work
        points = self.curve_tokens
        times_s = self.curve_s
        # The time is interpolated between two points. Past the last point, the last segment is extended.
        right = bisect_left(points, tokens, lo=1, hi=len(points) - 1)
        slope_s = (times_s[right] - times_s[right - 1]) / (points[right] - points[right - 1])
        time_s = times_s[right] + (tokens - points[right]) * slope_s
        return time_s + keys * self.key_s + pairs * self.pair_s + sequences * self.sequence_s


class _Versioned(msgspec.Struct):
    version: int


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_profile(name: str = DEFAULT_PROFILE) -> Profile:
    """`name` is the name of a shipped profile, or the path of a file."""
    path = _SHIPPED / f"{name}.json" if name in shipped_profiles() else Path(name)
    try:
        document = json.loads(path.read_bytes())  # It reads UTF-8 and UTF-16, with or without a byte-order mark.
        version = msgspec.convert(document, _Versioned).version
        if version != FORMAT_VERSION:
            raise UserError(f"the profile {name} has format version {version}; this release reads {FORMAT_VERSION}")
        return msgspec.convert(document, Profile)
    except OSError as error:
        shipped = ", ".join(shipped_profiles())
        raise UserError(f"cannot read the profile {name}: {error.strerror}. Those built in are {shipped}") from error
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not a profile as `pdctl fit` writes them: {error}") from error


def format_profile(profile: Profile) -> bytes:
    """Returns JSON with one line for each field, so that a curve is easy to read and to edit."""
    fields = msgspec.structs.asdict(profile)
    lines = [b'  "%s": %s' % (name.encode(), msgspec.json.encode(value)) for name, value in fields.items()]
    return b"{\n" + b",\n".join(lines) + b"\n}\n"
