"""Who sent a request, as far as the rest of the API needs to know."""

from dataclasses import dataclass

from fastapi import Request

from pdserve.router.accounts.meter import TokenMeter
from pdserve.router.api.guards.memory import Lease


@dataclass(frozen=True, slots=True)
class Caller:
    digest: str  # of its key; empty where no key is required
    tenant: int
    cache_scope: str  # equal for the keys that may share cached prefixes
    meter: TokenMeter | None  # None if its tokens have no limit
    memory: Lease  # what this request holds

    def cache_salt(self, given: str) -> str:
        """The length comes first, so that no choice of `given` can stand for another scope."""
        return f"{len(self.cache_scope)} {self.cache_scope}{given}" if self.cache_scope or given else ""


def caller_of(http: Request) -> Caller:
    caller: Caller = http.scope["state"]["caller"]
    return caller
