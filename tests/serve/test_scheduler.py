"""The scheduler, over the real sampler of a tiny model."""

import asyncio
import threading
from contextlib import closing

import pytest

from ratoon.backends.torch.live import TorchLiveSampler
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Request, Sampling
from ratoon.core.errors import ModelError, RunError
from ratoon.serve.scheduler import Scheduler
from ratoon.web.responses import QueueFullError
from tests.backends.live import (
    SIX,
    SYSTEM,
    Heard,
    assert_stock,
    count_passes,
    make_adapter,
    stock_model,
)

REQUEST = Request(SYSTEM, 0)
LONG = Sampling(900)


class Gate:
    """A constraint that holds the worker within a step, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, tokens):
        self.reached.set()
        assert self.opened.wait(60)
        return (1,)

    async def hold(self, scheduler):
        ticket = scheduler.submit(Request(SYSTEM, 0, self), Sampling(1), "base")
        await asyncio.to_thread(self.reached.wait, 60)
        return ticket


@pytest.fixture
def sampler(tiny_model):
    sampler = TorchLiveSampler(TorchSettings(model=tiny_model, tuning="none"), 1024)
    sampler.load("base", None)
    return sampler


def run(scenario, sampler, max_queue=32):
    with closing(Scheduler(sampler, max_queue)) as scheduler:
        return asyncio.run(asyncio.wait_for(scenario(scheduler), 60))


async def read(ticket, request=REQUEST):
    heard = Heard(request, SIX)
    heard.tokens = [token async for tokens in ticket for token in tokens]
    heard.outcome = ticket.completion
    return heard


def test_requests_that_arrive_during_a_step_share_the_next(sampler, tiny_model):
    passes, gate = count_passes(sampler), Gate()
    requests = [Request((*SYSTEM, n), n) for n in range(16)]

    async def scenario(scheduler):
        await gate.hold(scheduler)
        tickets = [scheduler.submit(request, SIX, "base") for request in requests]
        gate.opened.set()
        return await asyncio.gather(*map(read, tickets, requests))

    answers, stock = run(scenario, sampler), stock_model(tiny_model)

    assert passes == [len(SYSTEM) + 16, *[16] * 5]
    for heard in answers:
        assert_stock(stock, heard)


def test_a_request_is_answered_by_the_weights_that_had_the_name_when_it_came(
    sampler, tiny_model, tmp_path
):
    adapter = make_adapter(tiny_model, tmp_path)

    async def scenario(scheduler):
        before = scheduler.submit(REQUEST, SIX, "base")
        await scheduler.load("base", adapter)
        after = scheduler.submit(REQUEST, SIX, "base")
        await scheduler.unload("base")
        with pytest.raises(ModelError, match="not loaded"):
            await read(scheduler.submit(REQUEST, SIX, "base"))
        return await read(before), await read(after)

    before, after = run(scenario, sampler)

    assert_stock(stock_model(tiny_model), before)
    assert_stock(stock_model(tiny_model, adapter), after)


def test_a_full_queue_refuses_until_a_request_is_cancelled_or_ends(sampler):
    passes, gate = count_passes(sampler), Gate()

    async def scenario(scheduler):
        await gate.hold(scheduler)
        dropped = scheduler.submit(Request((1, 2, 3), 0), LONG, "base")
        with pytest.raises(QueueFullError, match="2 requests"):
            scheduler.submit(REQUEST, SIX, "base")
        dropped.cancel()
        admitted = scheduler.submit(REQUEST, Sampling(1), "base")
        gate.opened.set()
        await read(admitted)
        with pytest.raises(RunError, match="not finished"):
            await read(dropped)
        await asyncio.gather(*(read(scheduler.submit(REQUEST, Sampling(1), "base")) for _ in "ab"))

    run(scenario, sampler, max_queue=2)

    assert passes[0] == len(SYSTEM)


def test_failures_leave_it_working(sampler, tiny_model, tmp_path, monkeypatch):
    batch = sampler._batch

    def break_once():
        if sampler._jobs:
            monkeypatch.undo()
            raise MemoryError
        return batch()

    async def scenario(scheduler):
        with pytest.raises(ModelError, match="not a PEFT adapter"):
            await scheduler.load("base", tmp_path)
        with pytest.raises(MemoryError):
            await read(scheduler.submit(REQUEST, LONG, "base"))
        return await read(scheduler.submit(REQUEST, SIX, "base"))

    monkeypatch.setattr(sampler, "_batch", break_once)

    assert_stock(stock_model(tiny_model), run(scenario, sampler, max_queue=1))
    assert not sampler._jobs


def test_closing_fails_what_is_left_and_refuses_more(sampler):
    gate = Gate()

    async def scenario(scheduler):
        await gate.hold(scheduler)
        left = scheduler.submit(REQUEST, LONG, "base")
        closed = asyncio.create_task(asyncio.to_thread(scheduler.close))
        while not scheduler._closed:
            await asyncio.sleep(0.001)
        gate.opened.set()
        await closed
        with pytest.raises(RunError, match="stopping"):
            await read(left)
        with pytest.raises(RunError, match="stopping"):
            scheduler.submit(REQUEST, SIX, "base")
        with pytest.raises(RunError, match="stopping"):
            await scheduler.load("base", None)

    run(scenario, sampler)


def test_it_outlives_an_event_loop_that_leaves_an_answer_unread(sampler, tiny_model):
    gate = Gate()

    async def answer(scheduler):
        return await read(scheduler.submit(REQUEST, SIX, "base"))

    with closing(Scheduler(sampler, 2)) as scheduler:
        asyncio.run(gate.hold(scheduler))
        gate.opened.set()
        assert_stock(stock_model(tiny_model), asyncio.run(answer(scheduler)))
