"""A real fleet, links and dispatcher, with a registry and nodes that are queues in this process."""

import asyncio
import itertools
from contextlib import asynccontextmanager

from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.sampling import Sampling
from pdserve.common.settings import Role, RouterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.prompt import TOKEN_BYTES
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.streams.dispatcher import Dispatcher, DispatchTimings
from pdserve.router.streams.generation import GenerationRequest

PROMPT = [1, 2, 3]
TIMINGS = DispatchTimings(review_interval_s=0)


def token_at(position):
    """What every node samples there: a capital letter, to the tiny tokenizer."""
    return ord("A") + position % 26


def request(max_tokens=100, choice=0, **fields):
    return GenerationRequest(PROMPT, max_tokens, Sampling(), choice=choice, **fields)


async def settle():
    """Nothing here waits for a clock, so a fixed number of turns of the loop delivers all that is under way."""
    for _ in range(30):
        await asyncio.sleep(0)


class Connection:
    """Both calls to a node, as a router has them."""

    def __init__(self):
        self.progress, self.reports = asyncio.Queue(), asyncio.Queue()
        self.lengths, self.max_lens, self.held = {}, {}, set()  # by attempt
        self.numbers = itertools.count()
        self.last_start = None

    def call(self, method, *request):
        return self

    async def close(self):
        self.lengths.clear()

    async def read(self):
        if (report := await self.reports.get()) is None:
            raise ConnectionError("it was killed")
        return report

    async def write(self, orders):
        for start in orders.starts:
            self.last_start = start
            self.lengths[start.attempt], self.max_lens[start.attempt] = (
                len(start.prompt.tokens) // TOKEN_BYTES,
                start.max_len,
            )
            if start.held:
                self.held.add(start.attempt)
        for release in orders.releases:
            self.lengths[release.attempt] += len(release.tokens)
        for attempt in orders.cancels:
            self.lengths.pop(attempt, None)

    async def __aiter__(self):
        while True:
            yield await self.progress.get()


class Node:
    def __init__(self):
        self.state, self.connection = "ready", None  # A state of None is death.

    def connect(self):
        self.connection = Connection()
        self.become(self.state)
        return self.connection

    def become(self, state):
        self.state = state
        self.connection.reports.put_nowait(state and pb.Report(state=state, number=next(self.connection.numbers)))

    def step(self):
        """Makes a token for each sequence, except that one which is held says so first."""
        progress, connection = pb.Progress(), self.connection
        for attempt, position in list(connection.lengths.items()):
            if attempt in connection.held:
                connection.held.remove(attempt)
                progress.notices.add(attempt=attempt, kind=pb.Notice.HELD)
            else:
                progress.MergeFrom(pb.Progress(attempts=[attempt], positions=[position], tokens=[token_at(position)]))
                connection.lengths[attempt] += 1
                if position + 1 == connection.max_lens[attempt]:
                    del connection.lengths[attempt]
        connection.progress.put_nowait(progress)

    def notify(self, kind):
        notices = [pb.Notice(attempt=attempt, kind=kind) for attempt in self.connection.lengths]
        self.connection.progress.put_nowait(pb.Progress(notices=notices))


class Rig:
    """It stands in for the fleet's membership and credentials."""

    def __init__(self, settings, timings):
        self.nodes, self._members, self._assignments = {}, {}, {}
        self._member_views, self._assignment_views = asyncio.Queue(), asyncio.Queue()
        self.fleet = Fleet(membership=self, credentials=self, silence_s=3600, reconnect_delay_s=0)
        self.dispatcher = Dispatcher(self.fleet, settings, timings=timings)

    async def add(self, role="mixed"):
        name, fingerprint = f"node-{len(self.nodes)}", Fingerprint("w", "c", "f", 16)
        self.nodes[name] = Node()
        self._members[name] = Member(name, "a", "h", None, 1, "sim", [], "m", "m", "", "t", fingerprint, 9999, 999, 1)
        self._member_views.put_nowait(dict(self._members))
        await self.give(name, role)
        return self.nodes[name]

    async def give(self, name, role, drained=False):
        self._assignments[name] = Assignment(Role(role), drained)
        self._assignment_views.put_nowait(dict(self._assignments))
        await settle()

    async def kill(self, name):
        del self._members[name]
        self._member_views.put_nowait(dict(self._members))
        self.nodes[name].become(None)
        await settle()

    async def step(self, times=1):
        for _ in range(times):
            await settle()
            for node in self.nodes.values():
                if node.state not in (None, "stalled"):
                    node.step()
        await settle()

    def metric(self, name, **labels):
        return self.fleet.metrics.registry.get_sample_value(name, labels)

    def connect(self, node_id, address, record):
        return self.nodes[node_id].connect()

    async def watch_members(self):
        while True:
            yield await self._member_views.get()

    async def watch_assignments(self):
        while True:
            yield await self._assignment_views.get()


@asynccontextmanager
async def running_rig(timings=TIMINGS, **settings):
    rig = Rig(RouterSettings(**{"node_wait_s": 3600, **settings}), timings)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in (rig.fleet.run(), rig.dispatcher.run())]
        yield rig
        for task in tasks:
            task.cancel()
