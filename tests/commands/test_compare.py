"""`ratoon.compare`, on tiny models and on endpoints that are scripts on loopback."""

import json
from pathlib import Path

import pytest

import ratoon
from ratoon.backends.torch import loading
from ratoon.store.store import Store
from tests.judges import endpoint
from tests.runs import code


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    for name in ("OPENAI_API_KEY", "RATOON_KEY_A", "RATOON_KEY_B"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def eval_set(chats):
    return {"task": "chat", "data": chats, "precision": "float32", "max_tokens": 4}


@pytest.fixture(scope="module")
def played(eval_set):
    return eval_set | {"reward": code("letters"), "reward_range": (0, 1)}


def by_model(request):
    """The model ``good`` writes letters, ``bad`` digits, and ``flaky`` fails on half the rows."""
    if request["model"] == "flaky" and request["messages"][-1]["content"][-1] in "02468":
        return 400, {"error": {"message": f"no, {request['authorization']}"}}
    text = {"good": "yes", "bad": "123", "fair": "ye5"}.get(request["model"], "yes")
    return 200, {"choices": [{"message": {"content": text}}]}


def test_a_run_beats_its_base_by_what_train_reported(sft_run, eval_set):
    result = ratoon.compare("base", sft_run.output, **eval_set, split="test")

    assert (result.verdict, result.n, result.needed) == ("inconclusive", 6, 183)
    assert result.difference == pytest.approx(sft_run.gain, abs=1e-4)


def test_enough_problems_give_a_verdict_and_the_store_keeps_it(sft_run, eval_set, new_chats):
    result = ratoon.compare("base", sft_run.output, **eval_set | {"data": new_chats})

    assert (result.verdict, result.n, result.needed) == ("better", 200, None)
    assert result.in_words.startswith(f"B ({sft_run.output}) is better than A (base)")
    with Store() as store:
        (saved,) = store.evidence.comparisons()
    assert {"id": saved.id, **saved.content} == json.loads(json.dumps(result.summary()))
    assert (saved.content["winner"], saved.content["b"]["trained_on"]) == ("b", 0)


def test_sides_of_one_base_read_it_once_and_score_as_each_does_alone(
    sft, sft_run, played, new_chats, tiny_model, run, monkeypatch
):
    other = ratoon.train(**sft, lora_rank=2, lora_layers=1, output=run).adapter
    drawn = played | {"temperature": 1.0, "eval_size": 8, "data": new_chats}
    alone = {
        side: ratoon.evaluate(**drawn, model=tiny_model, adapter=adapter).evaluation.trials
        for side, adapter in {other: other, sft_run.adapter: sft_run.adapter, "base": None}.items()
    }
    loads, load = [], loading.load_base
    monkeypatch.setattr(loading, "load_base", lambda *how: loads.append(how) or load(*how))

    for a, b in [(sft_run.adapter, other), (other, "base")]:
        result = ratoon.compare(a, b, **drawn)
        assert (result.a.evaluation.trials, result.b.evaluation.trials) == (alone[a], alone[b])
    assert len(loads) == 2
    assert alone[other] != alone["base"]


def test_a_policy_ties_with_itself_since_both_meet_the_same_randomness(tiny_model, played):
    result = ratoon.compare(tiny_model, tiny_model, **played, samples=2, eval_size=8)

    assert (result.difference, result.verdict, result.n) == (0, "inconclusive", 8)
    assert len({trial.messages[-1]["content"] for trial in result.b.evaluation.trials}) > 8
    assert result.in_words.endswith("while the two tie.")
    assert 0 < result.a.latency.median <= result.a.latency.p95


def test_problems_that_either_side_was_trained_on_are_left_out(sft_run, eval_set, caplog):
    for sides in [(sft_run.adapter, "base"), ("base", sft_run.adapter)]:
        result = ratoon.compare(*sides, **eval_set)
        assert (result.n, result.a.trained_on + result.b.trained_on) == (8, 22)
    assert "22 of the 30 test problems are left out" in caplog.text

    with pytest.raises(ratoon.DataError, match="All 22 test problems are among those trained on"):
        ratoon.compare("base", sft_run.adapter, **eval_set, split="train")


def test_registry_versions_are_compared_on_a_saved_suite(sft_run, new_chats, tiny_model):
    ratoon.suites("held", save=True, task="chat", data=new_chats)
    with Store() as store:
        store.registry.register("bot", sft_run.adapter, tiny_model)

    result = ratoon.compare("bot@live", "bot@1", suite="held", precision="float32")

    assert (result.a.name, result.b.name, result.verdict) == ("bot@0", "bot@1", "better")
    with Store() as store:
        assert [saved.id for saved in store.evidence.comparisons("held")] == [result.id]


def test_an_endpoint_is_compared_with_a_model_in_this_process(tiny_model, played):
    with endpoint(by_model) as (url, _):
        result = ratoon.compare(tiny_model, f"{url}#good", **played)

    assert (result.verdict, result.b.evaluation.score, result.b.model) == ("better", 1, "good")
    (latency,) = [row for row in result.table() if row[0].startswith("Seconds")]
    assert ["batched" in cell for cell in latency[1:]] == [True, False]


def test_failures_are_reported_and_do_not_end_or_win_it(played, monkeypatch):
    """Pitfall 17."""

    def worst_is_low(messages, reply, row):
        return -10 if row["number"] == 1 else len(reply.strip("5"))

    monkeypatch.setenv("RATOON_KEY_B", "sk-secret")
    with endpoint(by_model) as (url, _):
        result = ratoon.compare(
            f"{url}#fair",
            f"{url}#flaky",
            **played | {"reward": worst_is_low, "reward_range": (-10, 3)},
        )

    b = result.summary()["b"]
    assert (b["failed"], b["rollouts"], result.n) == (15, 30, 15)
    assert (result.difference > 0, result.verdict) == (True, "inconclusive")
    assert "only one side failed" in result.in_words
    assert "Bearer ***" in b["first_error"]
    assert not any(b"sk-secret" in file.read_bytes() for file in Path(".ratoon").glob("*.*"))


def test_each_key_goes_only_to_its_own_server(played, monkeypatch):
    with endpoint(by_model) as (a, to_a), endpoint(by_model) as (b, to_b):
        monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
        monkeypatch.setenv("OPENAI_BASE_URL", a)
        ratoon.compare(f"{a}#bad", f"{b}#good", **played, eval_size=1)
        monkeypatch.setenv("RATOON_KEY_B", "sk-b")
        ratoon.compare(f"{a}#bad", f"{b}#good", **played, eval_size=1)

    assert {request["authorization"] for request in to_a} == {"Bearer sk-openai"}
    assert {request["authorization"] for request in to_b} == {"Bearer none", "Bearer sk-b"}


def test_a_wrong_key_shows_before_any_model_is_read(tiny_model, played, monkeypatch):
    monkeypatch.setattr(loading, "load_base", None)
    with (
        endpoint(lambda _: (401, {"error": {"message": "who?"}})) as (url, _),
        pytest.raises(ratoon.ServiceError, match=r"401.*RATOON_KEY_B"),
    ):
        ratoon.compare(tiny_model, f"{url}#good", **played)


def test_a_side_without_any_score_is_named(played):
    with (
        endpoint(lambda r: (400, "no") if r["model"] == "dead" else by_model(r)) as (url, _),
        pytest.raises(ratoon.TaskError, match=r"B \(.*#dead\): None of"),
    ):
        ratoon.compare(f"{url}#good", f"{url}#dead", **played, eval_size=2)
