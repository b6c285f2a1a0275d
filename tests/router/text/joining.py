"""Joins a stream's deltas as an answer that is sent whole does."""

from dataclasses import replace

from pdserve.router.api.guards.memory import MemoryReservation, RequestMemory
from pdserve.router.api.sending.whole import Transcript


def joined(deltas):
    transcript = Transcript(MemoryReservation(RequestMemory(2**30), tenant=0))
    for delta in deltas:
        transcript.add(delta)
    whole = transcript.whole()
    return replace(whole, calls=tuple(whole.calls), logprobs=tuple(whole.logprobs), offsets=tuple(whole.offsets))
