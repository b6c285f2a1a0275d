"""A worker's way to the accounts, which the first process holds so that limits and responses are the router's."""

import asyncio
from collections.abc import Callable

import msgspec

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.accounts.limits import Verdict
from pdserve.router.workers.pipe import Handlers, Pipe


class AskedAccounts:
    def __init__(self, pipe: Pipe, needs_key: bool) -> None:
        self.needs_key = needs_key
        self._call = pipe.call

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        verdict = await self._call("admit", digest, counted)
        return None if verdict is None else msgspec.convert(verdict, Verdict)

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        def pass_on(answer: asyncio.Future[float | None]) -> None:
            on_debt(answer.result() or 0.0)

        self._call("charge", digest, tokens).add_done_callback(pass_on)

    async def save(self, digest: str, response_id: str, value: bytes) -> None:
        await self._call("save", digest, response_id, value)

    async def load(self, digest: str, response_id: str) -> bytes | None:
        value: bytes | None = await self._call("load", digest, response_id)
        return value

    async def delete(self, digest: str, response_id: str) -> bool:
        return bool(await self._call("delete", digest, response_id))


def answer_accounts(accounts: Accounts) -> Handlers:
    async def charge(digest: str, tokens: int) -> float:
        debts_s: list[float] = []
        accounts.charge(digest, tokens, debts_s.append)  # The first process's own accounts answer at once.
        return max(debts_s, default=0.0)

    return {"charge": charge} | {name: getattr(accounts, name) for name in ("admit", "save", "load", "delete")}
