"""The seam between the HTTP API, which deals in text, and the cluster, which deals in token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pdserve.common.sampling import NO_RULES, Logprobs, Rules, Sampling
from pdserve.router.streams.score_table import ScoreTable

FinishReason = Literal["stop", "length"]

# A client this far behind has its sequence stopped, and resumed when it reads again.
MAX_UNREAD_TOKENS = 1024


class ClusterError(Exception):
    """A foreseen reason why a request has no answer."""

    cause = "error"  # its word in the metrics and the log


class OverloadedError(ClusterError):
    """Every queue is full. Nothing was started."""

    cause = "overloaded"
    retry_after_s = 1


class UnavailableError(ClusterError):
    """No node came to serve the request in time, or the router had to stop."""

    cause = "unavailable"


class GenerationError(ClusterError):
    """The request cannot be finished, on any node."""


class RulesError(GenerationError):
    """The request's own fault: its grammar failed, or its rules left no token to choose."""

    cause = "unsatisfiable"


class TokenBudget(Protocol):
    """The tokens that one key may still have made."""

    def spend_one(self) -> bool:
        """Charges a token that was made. Returns whether there may be more."""

    def when_refilled(self, resume: Callable[[], None]) -> None: ...

    def stop_waiting(self, resume: Callable[[], None]) -> None: ...


@dataclass(frozen=True, slots=True)
class Origin:
    request_id: str = ""
    model_name: str = ""
    model_key: str = ""  # only nodes with this key know what the tokens mean
    traceparent: str = ""
    tenant: int = 0  # stands for the API key; 0 where none is required
    budget: TokenBudget | None = None  # None for a key with no limit on tokens


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: Sequence[int]  # not empty, and every id is in the vocabulary
    max_tokens: int  # fits the context together with the prompt; 0 only computes the prompt
    sampling: Sampling
    stop_token_ids: tuple[int, ...] = ()
    choice: int = 0  # above 0, it has the prompt of the request before it
    origin: Origin = field(default_factory=Origin)
    rules: Rules = NO_RULES
    prompt_logprobs: int | None = None  # like `Sampling.logprobs`, for the prompt; choices can share the first's
    cache_salt: str = ""  # cached KV is shared only between requests with the same salt
    priority: int = 0  # among its tenant's sequences, the lowest goes first
    max_unread_tokens: int = MAX_UNREAD_TOKENS


class Generation(Protocol):
    """One running sequence. Whoever starts it must close it."""

    # Both are final once `read` has returned.
    cached_tokens: int  # of the prompt, found in a cache and not computed for this request
    prompt_logprobs: ScoreTable  # if asked for, those of prompt[1:]

    async def read(self) -> tuple[list[int], FinishReason | None]:
        """Waits for at least one new token, and returns a bounded number of new ones. Safe to cancel: no token is lost.

        The last tokens come with the reason; after "stop" the very last is the stop token. With `max_tokens`
        0, the result is no tokens and "length". Raises `UnavailableError` or `GenerationError`.
        """

    def take_logprobs(self) -> list[Logprobs]:
        """If asked for, one for each token that `read` has returned since the last call."""

    def close(self, *, completed: bool = False) -> None:
        """Stops the work if it is still going: `completed` after a stop string. May be called more than once."""


class Cluster(Protocol):
    def unready_reason(self) -> str | None:
        """Why `/health` should fail, or None when requests can be served."""

    def known_max_model_len(self, model_key: str) -> int | None:
        """The longest sequence, prompt and answer together, that the nodes take; None before any has joined."""

    def is_simulated(self, model_key: str) -> bool:
        """Whether any of the model's nodes has the sim backend."""

    async def max_model_len(self, model_key: str) -> int:
        """The same, after waiting a bounded time for a node. Raises `UnavailableError` or `OverloadedError`."""

    def start(self, requests: list[GenerationRequest]) -> list[Generation]:
        """Starts all of the sequences, or raises `OverloadedError` and starts none."""
