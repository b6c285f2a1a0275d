"""A node's measured speed and size, as `pdctl fit` stores it. The simulator and the sim backend use it."""

import json
from bisect import bisect_left, bisect_right
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.errors import UserError
from pdserve.common.steptime import Work, WorkCounter

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, FORMAT_VERSION)
# Version 1 has neither of these fields. It describes full attention, whose size does not depend on its blocks.
_VERSION_2_FIELDS = ("block_size", "cache_shape")
_DEFAULT_BLOCK_SIZE = 16
DEFAULT_PROFILE = "h100-qwen3-8b"
_SHIPPED = Path(__file__).with_name("profiles")

Count = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int
    description: str
    gpus_per_node: Count
    # The pool has `kv_tokens` / `block_size` blocks, of `kv_token_bytes` * `block_size` bytes each.
    kv_tokens: Count
    kv_token_bytes: Count
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1024)] = _DEFAULT_BLOCK_SIZE
    cache_shape: CacheShape = FULL_CACHE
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
    sequence_s: Seconds  # This includes the reading and writing of a recurrent state.

    def __post_init__(self) -> None:
        if len(self.curve_tokens) != len(self.curve_s) or len(self.curve_tokens) < 2:
            raise ValueError("curve_tokens and curve_s need the same number of points, and at least two")
        if self.curve_tokens[0] != 1 or any(left >= right for left, right in pairwise(self.curve_tokens)):
            raise ValueError("curve_tokens must rise from 1")
        if not self.curve_s[0] or any(left > right for left, right in pairwise(self.curve_s)):
            raise ValueError("curve_s must start above 0 and never fall")
        shape = self.cache_shape
        if self.version == 1 and (self.block_size, shape) != (_DEFAULT_BLOCK_SIZE, FULL_CACHE):
            raise ValueError("block_size and cache_shape need format version 2")
        if bool(shape.window) != bool(shape.window_blocks):
            raise ValueError("cache_shape needs both window and window_blocks, or neither")
        if shape.window and shape.state_blocks:
            raise ValueError("cache_shape cannot have both a window and a state")
        if not shape.has_full and not shape.window:
            raise ValueError("cache_shape needs full attention or a window")
        if not shape.resumes_anywhere and self.longest_sequence(self.block_size) < min(2, self.max_model_len):
            raise ValueError("kv_tokens leaves no room for a sequence of this cache_shape")

    @property
    def counter(self) -> WorkCounter:
        """Counts the work that `step_s` takes."""
        return WorkCounter.of(self.cache_shape, self.block_size)

    def shape_in_blocks_of(self, block_size: int) -> CacheShape:
        """Returns the shape of the same cache in blocks of another size."""
        shape = self.cache_shape
        if not shape.state_blocks:
            return shape
        return msgspec.structs.replace(shape, state_blocks=max(1, round(self.counter.state_size / block_size)))

    def longest_sequence(self, block_size: int) -> int:
        """Returns the most tokens that a sequence may have on a node with blocks of this size."""
        blocks_for = partial(self.shape_in_blocks_of(block_size).max_blocks, block_size=block_size)
        return bisect_right(range(1, self.max_model_len + 1), self.kv_tokens // block_size, key=blocks_for)

    def step_s(self, work: Work) -> float:
        tokens, keys, pairs, sequences = work
        if self.cache_shape.state_blocks:
            # Other kernels read a state than read KV, and they need not reach the same bandwidth.
            keys -= sequences * self.counter.state_keys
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
        if version not in _READABLE_VERSIONS:
            readable = " and ".join(map(str, _READABLE_VERSIONS))
            raise UserError(f"the profile {name} has format version {version}; this release reads {readable}")
        return msgspec.convert(document, Profile)
    except OSError as error:
        shipped = ", ".join(shipped_profiles())
        raise UserError(f"cannot read the profile {name}: {error.strerror}. Those built in are {shipped}") from error
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not a profile as `pdctl fit` writes them: {error}") from error


def format_profile(profile: Profile) -> bytes:
    """Returns JSON with one line for each field, so that a curve is easy to read and to edit."""
    fields = msgspec.structs.asdict(profile)
    if profile.version == 1:
        fields = {name: value for name, value in fields.items() if name not in _VERSION_2_FIELDS}
    lines = [b'  "%s": %s' % (name.encode(), msgspec.json.encode(value)) for name, value in fields.items()]
    return b"{\n" + b",\n".join(lines) + b"\n}\n"
