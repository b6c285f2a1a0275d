"""No failure of a job is lost, not even one in its clean-up."""

import asyncio

import pytest

from pdserve.common.runtime.tasks import first_of


async def failing_clean_up():
    try:
        await asyncio.Future()
    finally:
        raise OSError("the clean-up failed")


async def fail():
    raise KeyError("the job failed")


async def test_a_clean_ups_failure_is_raised():
    with pytest.raises(OSError, match="the clean-up failed"):
        await first_of(asyncio.sleep(0), failing_clean_up())


async def test_a_failure_arrives_as_itself_and_cuts_no_other_clean_up_short():
    cleaned = []

    async def slow_clean_up():
        try:
            await asyncio.Future()
        finally:
            for _ in range(10):
                await asyncio.sleep(0)
            cleaned.append(True)

    with pytest.raises(KeyError):
        await first_of(slow_clean_up(), failing_clean_up(), fail())
    assert cleaned and not asyncio.current_task().cancelling()


async def test_it_is_logged_beside_the_failure_that_came_first(caplog):
    with pytest.raises(KeyError):
        await first_of(fail(), failing_clean_up())
    assert "the clean-up failed" in caplog.text


async def test_it_is_logged_and_does_not_swallow_a_cancellation(caplog):
    running = asyncio.create_task(first_of(failing_clean_up()))
    for _ in range(3):
        await asyncio.sleep(0)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert "the clean-up failed" in caplog.text


async def test_a_failure_in_the_same_turn_as_a_cancellation_is_logged(caplog):
    due = asyncio.Event()

    async def fail_when_due():
        await due.wait()
        await fail()

    running = asyncio.create_task(first_of(fail_when_due()))
    for _ in range(3):
        await asyncio.sleep(0)
    due.set()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert "the job failed" in caplog.text


async def test_a_second_cancellation_interrupts_a_clean_up_that_is_stuck():
    async def stuck_clean_up():
        try:
            await asyncio.Future()
        finally:
            await asyncio.Future()

    running = asyncio.create_task(first_of(stuck_clean_up()))
    for _ in range(2):
        for _ in range(5):
            await asyncio.sleep(0)
        assert not running.done()
        running.cancel()
    await asyncio.wait([running], timeout=60)
    assert running.cancelled()
