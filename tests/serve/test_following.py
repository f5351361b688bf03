"""The server and the registry: swaps, canaries and versions that cannot be served."""

import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import ratoon
from ratoon.serve.routing import Contender, Lineup
from ratoon.store.registry import Registry
from ratoon.store.store import Store
from ratoon.tokens.constraints import Schemas
from ratoon.tokens.files import RENDERING_FILE
from tests.backends.live import make_adapter
from tests.models import CHATML
from tests.serve.support import ask, parroting, stream, text_of
from tests.serving import eventually, serving

FAST = {"precision": "float32", "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [make_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


@pytest.fixture
def registry(store_url):
    with Store(store_url) as store:
        yield store.registry


@pytest.fixture
def versions(registry, adapters, tiny_model):
    return [registry.register("default", adapter, tiny_model) for adapter in adapters]


def test_swaps_under_load_fail_no_request_and_each_answer_is_of_one_version(
    registry, versions, adapters, store_url
):
    def keep_asking(streamed):
        while not done.is_set():
            answer = stream(served)[1] if streamed else ask(served)
            answers.append((answer.system_fingerprint, text_of(answer)))

    def wait_for(version):
        since = len(answers)
        eventually(lambda: version in dict(answers[since:]) or any(c.done() for c in clients))

    answers, done = [], threading.Event()
    registry.promote(versions[0], against=0)
    with serving(database_url=store_url, **FAST) as served, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, streamed) for streamed in (False, True) * 2]
        try:
            wait_for("v1")
            registry.promote(versions[1], against=1)
            wait_for("v2")
            for version in ("v1", "v0"):
                registry.rollback("default")
                wait_for(version)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert len(set(answers)) == len({text for _, text in answers}) == 3
    assert dict(answers)["v2"] == ratoon.Conversation(adapter=adapters[1], **FAST).say("Hi")


def test_a_version_is_unloaded_after_its_last_request(tiny_model, registry, versions, store_url):
    with parroting(tiny_model, database_url=store_url) as (served, parrot):
        chunks = ask(served, "…", stream=True)
        registry.promote(versions[0], against=0)
        eventually(lambda: served.status()["live"] == 1)
        assert parrot.versions == {"v0", "v1"}
        parrot.go_on.set()
        assert {chunk.system_fingerprint for chunk in chunks} == {"v0"}
        eventually(lambda: parrot.versions == {"v1"})


def test_a_replaced_versions_memory_does_not_wait_for_the_collector(
    registry, versions, store_url, monkeypatch, request
):
    def tracked(vocabulary):
        alive.add(schemas := Schemas(vocabulary))
        return schemas

    alive = weakref.WeakSet()
    monkeypatch.setattr("ratoon.tokens.renderer.Schemas", tracked)
    request.addfinalizer(gc.enable)
    gc.disable()
    registry.promote(versions[0], against=0)
    with serving(database_url=store_url, **FAST) as served:
        ask(served, response_format={"type": "json_object"})
        assert len(alive) == 1
        registry.promote(versions[1], against=1)
        eventually(lambda: not alive)


def test_a_version_is_prompted_as_it_was_trained(
    tiny_model, registry, adapters, store_url, tmp_path
):
    adapter = shutil.copytree(adapters[0], tmp_path / "adapter")
    (adapter / RENDERING_FILE).write_text(json.dumps({"template": f"Mine:{CHATML}"}))
    registry.promote(registry.register("default", adapter, tiny_model), against=0)
    with parroting(tiny_model, database_url=store_url) as (served, parrot):
        ask(served)
        registry.rollback("default")
        eventually(lambda: served.status()["live"] == 0)
        ask(served)
    assert [prompt.startswith("Mine:") for prompt in parrot.prompts] == [True, False]


def test_a_version_that_cannot_be_loaded_leaves_the_last_one_answering(
    tiny_model, registry, adapters, store_url, tmp_path
):
    damaged = shutil.copytree(adapters[0], tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"\0" * 64)
    with serving(model=tiny_model, database_url=store_url, **FAST) as served:
        for adapter, base, problem in [
            (damaged, tiny_model, "Version 1 of 'default' cannot be loaded"),
            (adapters[0], "a/b", "adapts a/b"),
        ]:
            registry.promote(registry.register("default", adapter, base), against=0)
            assert problem in eventually(lambda: served.status()["problem"])
            assert ask(served).system_fingerprint == "v0"
            registry.rollback("default")
            eventually(lambda: not served.status()["problem"])


def test_a_version_that_failed_to_load_is_not_tried_at_each_poll(
    tiny_model, registry, versions, store_url, monkeypatch
):
    with parroting(tiny_model, database_url=store_url) as (served, parrot):
        monkeypatch.setattr(parrot, "load", load := Mock(side_effect=MemoryError))
        monkeypatch.setattr(Registry, "state", state := Mock(wraps=registry.state))
        registry.promote(versions[0], against=0)
        assert "MemoryError" in eventually(lambda: served.status()["problem"])
        polls = state.call_count
        eventually(lambda: state.call_count > polls + 2)
        assert load.call_count == 1


def test_a_live_version_of_another_base_stops_the_start(tiny_model, registry, adapters, store_url):
    registry.promote(registry.register("default", adapters[0], "a/b"), against=0)
    with (
        pytest.raises(ratoon.ModelError, match="adapts a/b"),
        parroting(tiny_model, database_url=store_url),
    ):
        pass


def test_an_adapter_that_is_given_stands_in_for_the_registry(
    registry, versions, adapters, store_url
):
    registry.promote(versions[0], against=0)
    with serving(adapter=adapters[1], database_url=store_url, **FAST) as served:
        answer = ask(served)
    assert answer.system_fingerprint == "adapter"
    assert text_of(answer) == ratoon.Conversation(adapter=adapters[1], **FAST).say("Hi")


def test_a_canary_has_its_share_of_the_users_and_each_trial_draws_anew():
    def users(trial):
        lineup = Lineup(Contender(None, 1), Contender(None, 2), 0.1, trial)
        return {user for user in range(10_000) if lineup.assign(str(user))[0] == "canary"}

    assert 900 < len(users("first")) < 1100
    assert 60 < len(users("first") & users("second")) < 140


def test_a_user_keeps_their_version_across_a_restart(tiny_model, registry, versions, store_url):
    def answered_by(**who):
        return ask(served, "", **who).system_fingerprint

    registry.promote(versions[0], against=0, share=0.5)
    with parroting(tiny_model, database_url=store_url, capture=False) as (served, _):
        assert served.status()["canary"] == {"version": 1, "share": 0.5}
        first = [answered_by(user=f"u{n}") for n in range(30)]
    with parroting(tiny_model, database_url=store_url, capture=False) as (served, _):
        assert [answered_by(safety_identifier=f"u{n}") for n in range(30)] == first
        assert len({answered_by(metadata={"episode": "e"}) for _ in range(12)}) == 1
    assert set(first) == {"v0", "v1"}


def test_a_trial_counts_each_draw_once_and_goes_on_after_a_restart(
    tiny_model, registry, versions, store_url
):
    def counts():
        evidence = served.status()["evidence"]
        arms = [evidence["live"], evidence["canary"]] if evidence else []
        return [sum(arm[name] for arm in arms) for name in ("users", "rewards")]

    with parroting(tiny_model, database_url=store_url) as (served, _):
        earlier = ask(served, user="before the trial")
        registry.promote(versions[0], against=0, share=0.5)
        eventually(lambda: served.status()["canary"])
        served.reward(1, completion_id=earlier.id)
        for answer in (ask(served, n=3), ask(served, n=3, user="ada")):
            for choice in (2, 1, 0):
                served.reward(1, completion_id=answer.id, choice=choice)
        eventually(lambda: counts() == [2, 4])
    with parroting(tiny_model, database_url=store_url) as (served, _):
        assert counts() == [2, 4]


@pytest.mark.parametrize(("winner", "action"), [("v1", "promote"), ("v0", "decline")])
def test_rewards_settle_a_canary(tiny_model, registry, versions, store_url, winner, action):
    with parroting(tiny_model, database_url=store_url, reward_range=(0, 1)) as (served, _):
        registry.promote(versions[0], against=0, share=0.5)
        eventually(lambda: served.status()["canary"])
        for user in range(2000):
            answer = ask(served, "", user=f"u{user}")
            served.reward(int(answer.system_fingerprint == winner), completion_id=answer.id)
            if not served.status()["canary"]:
                break
        assert ask(served).system_fingerprint == winner
        assert [served.status()["evidence"][arm]["version"] for arm in ("live", "canary")] == [0, 1]
    _, change = registry.history("default")
    (evidence,) = change.details["evidence"]
    assert (change.action, change.canary, change.forced) == (action, None, False)
    assert evidence["difference"] == (1 if action == "promote" else -1)


@pytest.mark.parametrize("is_to_blame", [True, False])
def test_when_rewards_fall_the_last_version_is_tried_again_and_only_a_loser_is_rolled_back(
    tiny_model, registry, versions, store_url, is_to_blame
):
    def until(done, rewards):
        while not done():
            answer = ask(served, "", user=f"u{next(users)}")
            served.reward(rewards[answer.system_fingerprint], completion_id=answer.id)

    users, first = iter(range(2000)), iter([False] * 30)
    with parroting(tiny_model, database_url=store_url, reward_range=(0, 1)) as (served, _):
        until(lambda: next(first, True), {"v0": 1})
        registry.promote(versions[0], against=0)
        eventually(lambda: served.status()["live"] == 1)
        until(lambda: served.status()["canary"], {"v0": 1, "v1": 0})
        assert served.status()["canary"] == {"version": 0, "share": 0.5}
        until(lambda: not served.status()["canary"], {"v0": +is_to_blame, "v1": 1 - is_to_blame})
    assert registry.state("default").live == (0 if is_to_blame else 1)
    assert registry.history("default")[-1].action == ("rollback" if is_to_blame else "promote")
