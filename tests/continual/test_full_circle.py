"""Serve, capture, reward, train, compare, promote and serve again, as one client sees it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from statistics import fmean

import ratoon
from ratoon.store.store import Store
from tests.continual.watching import frozen_heap, one_round, settings_for  # noqa: F401
from tests.serving import eventually, serving

CALLS = 80
CHOICES, GOOD = {"enum": [1, 2, 3, 4]}, 3


async def eval_set(problem, policy):
    reply = await policy([{"role": "user", "content": f"Q{problem.seed % 1000}"}], schema=CHOICES)
    return float(json.loads(reply.text) == GOOD)


class Customer:
    """Never asks the same thing twice, and never retries: a failed request fails the test."""

    def __init__(self, served):
        self._served, self._numbers = served, count(1000)

    def ask(self, temperature=1):
        number = next(self._numbers)
        return self._served.client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": f"Q{number}"}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": CHOICES},
            },
            seed=number,
            temperature=temperature,
        )

    def session(self, reward=None, temperature=1):
        """The share of good answers, and the versions that gave them."""
        answers = [self.ask(temperature) for _ in range(CALLS)]
        good = [json.loads(answer.choices[0].message.content) == GOOD for answer in answers]
        for answer, value in zip(answers, good, strict=True) if reward else ():
            self._served.reward(reward(value), completion_id=answer.id)
        return fmean(good), {answer.system_fingerprint for answer in answers}

    @contextmanager
    def asking(self):
        """Go on asking meanwhile. Gives the versions that answer, as they do."""
        versions, done = [], threading.Event()

        def keep_asking():
            while not done.wait(0.1):
                versions.append(self.ask().system_fingerprint)

        with ThreadPoolExecutor(1) as thread:
            asker = thread.submit(keep_asking)
            try:
                eventually(lambda: versions or asker.done())
                yield versions
            finally:
                done.set()
                asker.result()


def test_the_same_client_gets_better_answers_and_never_those_of_a_damaged_model(
    tiny_model, tmp_path
):
    settings = settings_for(tiny_model, tmp_path)
    store = {"database_url": settings["database_url"]}
    ratoon.suites(
        "eval_set",
        save=True,
        task=f"{__file__}:eval_set",
        eval_size=60,
        temperature=1,
        reward_range=(0, 1),
        **store,
    )
    settings |= {"suite": "eval_set", "quiet_minutes": 0, "min_trajectories": CALLS, "steps": 12}

    with serving(model=tiny_model, precision="float32", **store) as served:
        customer = Customer(served)
        before, versions = customer.session(reward=float)
        assert versions == {"v0"}

        with customer.asking() as versions:
            assert one_round(settings).state == "promoted"
            eventually(lambda: "v1" in versions)
        assert (versions[0], versions) == ("v0", sorted(versions))

        after, versions = customer.session()
        assert versions == {"v1"}
        assert after > before + 0.3

        # Rewards that are the wrong way round damage the next candidate.
        customer.session(reward=lambda good: 1.0 - good, temperature=2)
        with customer.asking() as versions:
            damaged = one_round(settings)
        assert (damaged.state, damaged.details["verdict"]) == ("declined", "worse")
        assert {*versions, customer.ask().system_fingerprint} == {"v1"}

    with Store(settings["database_url"]) as kept:
        history = [(change.action, change.version) for change in kept.registry.history("default")]
    assert history == [("promote", 1), ("decline", 2)]
