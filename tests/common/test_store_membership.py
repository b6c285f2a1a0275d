"""A member's lease, when its first write is cut short."""

import asyncio
import contextlib

import pytest

from pdserve.common.registry import membership
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Leader
from pdserve.common.registry.store import RegistryError

ME, KEY = Leader("router", "1"), "/pdserve/test/leader"


class Deaf(EtcdStore):
    """Its first `create` is stored, and the answer is whatever `answer` comes to."""

    def __init__(self, endpoint):
        super().__init__(endpoint, user=EMBEDDED_USER, password="password")
        self.stored, self.answer = asyncio.Event(), asyncio.Future()

    async def create(self, key, value, lease=0):
        standing = await super().create(key, value, lease)
        if not self.stored.is_set():
            self.stored.set()
            await self.answer
        return standing


@pytest.fixture
async def store(monkeypatch):
    monkeypatch.setattr(membership, "LEASE_TTL_S", 600)
    monkeypatch.setattr(membership.random, "uniform", lambda *_: 0)  # the pause between refreshes
    async with embedded_registry("password") as endpoint:
        store = Deaf(endpoint)
        yield store
        await store.close()


@contextlib.asynccontextmanager
async def campaigning(store):
    leads = asyncio.Event()
    campaign = asyncio.create_task(Membership(store, "test").campaign(ME, lambda leader: leader == ME and leads.set()))
    await store.stored.wait()
    assert await store.get(KEY)
    yield leads
    campaign.cancel()
    await asyncio.wait([campaign])


async def test_a_router_that_stops_in_its_first_claim_frees_the_key(store):
    async with campaigning(store):
        pass
    assert await store.get(KEY) is None


async def test_a_claim_whose_answer_was_lost_stays_under_the_lease_that_the_router_holds(store):
    store.answer.set_exception(RegistryError("no answer"))
    async with campaigning(store) as leads:
        await leads.wait()
    assert await store.get(KEY) is None
