"""The seam between the HTTP API, which deals in text, and the cluster, which deals in token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pdserve.common.media import MediaSpan
from pdserve.common.sampling import NO_RULES, Logprobs, Rules, Sampling
from pdserve.router.streams.score_table import ScoreTable

FinishReason = Literal["stop", "length"]

# A client this far behind has its sequence stopped, and resumed when it reads again.
MAX_UNREAD_TOKENS = 1024


class ClusterError(Exception):
    """A foreseen reason why a request has no answer."""

    cause = "error"  # The metrics and the log name the failure with this word.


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
    """The request itself is at fault: its grammar failed, or its rules left no token to choose."""

    cause = "unsatisfiable"


class TokenBudget(Protocol):
    """Limits how many tokens are generated for one API key."""

    def spend_one(self) -> bool:
        """Charges one generated token. Returns whether the stream may go on."""

    def when_refilled(self, resume: Callable[[], None]) -> None: ...

    def stop_waiting(self, resume: Callable[[], None]) -> None: ...


@dataclass(frozen=True, slots=True)
class Origin:
    """Who sent a request, and for which model."""

    request_id: str = ""  # The `id` in the response's body.
    http_request_id: str = ""  # The response's X-Request-Id, which the client may have chosen.
    model_name: str = ""
    model_key: str = ""  # Only nodes with this key know what the request's token ids mean.
    traceparent: str = ""
    tenant: int = 0  # The tenant stands for the API key. It is 0 where no key is required.
    budget: TokenBudget | None = None  # A key with no limit on tokens has no budget.


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: Sequence[int]  # The prompt is not empty, and every id is in the vocabulary.
    max_tokens: int  # These fit the context together with the prompt. With 0, only the prompt is computed.
    sampling: Sampling
    stop_token_ids: tuple[int, ...] = ()
    choice: int = 0  # A request whose choice is above 0 has the same prompt as the request before it.
    origin: Origin = field(default_factory=Origin)
    rules: Rules = NO_RULES
    # This is `Sampling.logprobs` for the prompt. A prompt's other choices can share the first choice's result.
    prompt_logprobs: int | None = None
    cache_salt: str = ""  # Cached KV is shared only between requests with the same salt.
    priority: int = 0  # Among one tenant's sequences, the lowest priority goes first.
    max_unread_tokens: int = MAX_UNREAD_TOKENS
    media: tuple[MediaSpan, ...] = ()  # The caller holds these items in the store until it closes the sequence.


class Generation(Protocol):
    """One running sequence. Whoever starts it must close it."""

    # These two are final once `read` has returned.
    cached_tokens: int  # the prompt's tokens that were found in a cache, and not computed for this request
    prompt_logprobs: ScoreTable  # the logprobs of prompt[1:], if the request asked for them

    async def read(self) -> tuple[list[int], FinishReason | None]:
        """Waits for at least one new token, and returns a bounded number of new ones. Safe to cancel: no token is lost.

        The last tokens come with the reason; after "stop" the very last is the stop token. With `max_tokens`
        0, the result is no tokens and "length". Raises `UnavailableError` or `GenerationError`.
        """

    def take_logprobs(self) -> list[Logprobs]:
        """If the request asked for logprobs, returns those of the tokens that were read since the last call."""

    def close(self, *, completed: bool = False) -> None:
        """Stops the work if it is still going. Give `completed` after a stop string. It may be called repeatedly."""


class Cluster(Protocol):
    def unready_reason(self) -> str | None:
        """Why `/health` should fail, or None when requests can be served."""

    def known_max_model_len(self, model_key: str) -> int | None:
        """The longest sequence, prompt and answer together, that the nodes take; None before any has joined."""

    def is_simulated(self, model_key: str) -> bool:
        """Whether any of the model's nodes has the sim backend."""

    def lacks_encoder(self, model_key: str) -> bool:
        """Whether the model has ready nodes, and none of them takes media."""

    async def max_model_len(self, model_key: str) -> int:
        """Like `known_max_model_len`, but waits a while for a node. Raises `UnavailableError` or `OverloadedError`."""

    def start(self, requests: list[GenerationRequest]) -> list[Generation]:
        """Starts all of the sequences, or raises `OverloadedError` and starts none."""
