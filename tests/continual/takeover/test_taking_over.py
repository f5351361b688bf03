"""`serve --take-over`, `watch` and `kinds` together, with a tiny model and a stand-in upstream."""

import json
import random
import shutil
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import ratoon
from ratoon.continual.takeover import serving as serving_module
from ratoon.continual.takeover import standing
from ratoon.continual.takeover.learning import KindRounds
from ratoon.continual.takeover.standing import Lesson
from ratoon.continual.takeover.traffic import Seen
from ratoon.formats.chat_completions import Choice
from ratoon.serve.calls import Note
from ratoon.store.calls import CallFilter
from ratoon.store.captures import Capture
from ratoon.store.registry import Registry
from ratoon.store.store import Store
from tests.dashboard.dashboards import Reader
from tests.judges import endpoint
from tests.serving import eventually, serving

LEVEL = 0.8
UPSTREAM = {}
SYSTEMS = {
    "labels": "Say whether the code is hot or cold.",
    "tool calls": "Open the valve for a hot code.",
    "free text": "Write the customer a note.",
}
VALVE = {"type": "object", "properties": {"open": {"type": "boolean"}}, "required": ["open"]}
TOOLS = [{"type": "function", "function": {"name": "valve", "parameters": VALVE}}]


class Killed(BaseException):
    """Nothing catches it, so the round is left as a kill leaves it."""


def request(sort, n, more=""):
    text = f"{n} {random.Random(n).choice('hc') * 4}{more}"
    messages = [{"role": "system", "content": SYSTEMS[sort]}, {"role": "user", "content": text}]
    return {"model": "big", "messages": messages} | (
        {"tools": TOOLS} if sort == "tool calls" else {}
    )


def truth(body, flipped=False):
    system, text = (message["content"] for message in body["messages"])
    is_hot = ("hhh" in text) != flipped
    if "tools" in body:
        call = {"name": "valve", "arguments": json.dumps({"open": is_hot}, separators=",:")}
        return {"tool_calls": [{"id": "c", "type": "function", "function": call}]}
    label = "hot" if is_hot else "cold"
    return {"content": label if system == SYSTEMS["labels"] else f"We find it {label} today."}


def capture(url, sort, numbers, answer=truth, user=None):
    with Store(url) as store:
        for body in (request(sort, n) for n in numbers):
            said = answer(body)
            asked = Capture(messages=body["messages"], tools=body.get("tools", ()), reply="")
            extra = {"ratoon": {"asked": {"model": "big"}, "level": LEVEL, "seconds": 9}}
            answered = {"reply": said.get("content", ""), "tool_calls": said.get("tool_calls", ())}
            store.captures.add(replace(asked, user=user, extra=extra, **answered))


@pytest.fixture(scope="module", autouse=True)
def upstream():
    def answer(body):
        choice = {"message": truth(body, UPSTREAM["flipped"]), "finish_reason": "stop"}
        return 200, {"model": "big", "choices": [choice], "usage": {"total_tokens": 50}}

    with endpoint(answer) as (UPSTREAM["url"], _):
        yield


def proxy(url, flipped=False, **settings):
    UPSTREAM["flipped"] = flipped
    usual = {"upstream": UPSTREAM["url"], "take_over": LEVEL, "audit_share": 1e-9}
    return serving(database_url=url, precision="float32", **usual | settings)


def ask(served, sort, n, more="", /, **options):
    return served.client.chat.completions.create(**request(sort, n, more) | options)


def kinds(url):
    return {kind["sort"]: kind for kind in ratoon.kinds(database_url=url).kinds}


@pytest.fixture(scope="module")
def watching(tiny_model, tmp_path_factory):
    pace = {"steps": 40, "batch_size": 8, "lr": 0.02, "precision": "float32", "backend": "cpu"}
    return pace | {"model": tiny_model, "output": tmp_path_factory.mktemp("runs"), "once": True}


@pytest.fixture(scope="module")
def learned(watching, tmp_path_factory):
    """A store in which two of three kinds are taken over. Tests get a copy, as ``url``."""
    file = tmp_path_factory.mktemp("learned") / "store.sqlite"
    with proxy(f"sqlite:///{file}") as served:
        for n in range(200):
            ask(served, "labels", n)
    for sort in ("tool calls", "free text"):
        capture(f"sqlite:///{file}", sort, range(200))
    return file, ratoon.watch(database_url=f"sqlite:///{file}", **watching)


@pytest.fixture
def url(learned, tmp_path):
    return f"sqlite:///{shutil.copytree(learned[0].parent, tmp_path / 'copy') / 'store.sqlite'}"


def test_of_three_kinds_two_are_answered_here_and_a_client_can_tell(learned, url, watching, cli):
    assert [done.state for done in learned[1].rounds] == ["promoted"] * 2
    assert not [*watching["output"].glob("*round*")]
    with proxy(url) as served:
        answers = {sort: [ask(served, sort, n) for n in range(900, 920)] for sort in SYSTEMS}
    listed = kinds(url)
    assert {answer.model for answer in answers["free text"]} == {"big"}
    assert "Free text stays upstream" in listed["free text"]["reason"]
    for sort in ("labels", "tool calls"):
        kind = listed[sort]
        local = {n: a for n, a in enumerate(answers[sort], 900) if a.model == kind["name"]}
        assert (kind["state"], kind["calls"], kind["answered"]) == ("taken over", 220, len(local))
        assert len(local) >= 10
        for n, answer in local.items():
            message, expected = answer.choices[0].message, truth(request(sort, n))
            assert message.content == expected.get("content")
            arguments = [call["function"]["arguments"] for call in expected.get("tool_calls", ())]
            assert [call.function.arguments for call in message.tool_calls or ()] == arguments
    assert listed["labels"]["tokens_saved"] == 50 * listed["labels"]["answered"]
    assert listed["tool calls"]["seconds_saved"] > 8 * listed["tool calls"]["answered"]
    with proxy(url) as restarted:
        figures = {kind["name"]: kind["answered"] for kind in restarted.status()["kinds"]}
    assert figures == {k["name"]: k["answered"] for k in listed.values() if k["version"]}
    assert "Deciding fields: valve.open" in cli("kinds", "--database-url", url).out
    assert "Version 1 of default:kind-" in cli("models", "--database-url", url).out


def test_a_local_answer_takes_a_reward_but_is_never_training_data(url):
    with proxy(url) as served:
        for n in range(900, 910):
            ask(served, "labels", n, metadata={"episode": f"e{n}"})
            served.reward(1, episode=f"e{n}")
        kind = kinds(url)["labels"]
        assert served.http.get("/dashboard/model", params={"name": kind["name"]}).is_success
    assert kind["answered"]
    for served_by, count in ((None, 10 - kind["answered"]), (kind["name"], 0)):
        windows = ratoon.windows(database_url=url, served_by=served_by).windows
        assert sum(len(window.ready) for window in windows) == count


def test_what_it_was_not_calibrated_on_goes_upstream(url):
    french = [{"role": "system", "content": SYSTEMS["labels"] + " In French."}]
    with proxy(url) as served:
        n = next(n for n in range(900, 920) if ask(served, "labels", n).model != "big")
        messages = french + request("labels", n)["messages"][1:]
        for options in ({"model": "other"}, {"logprobs": True}, {"n": 2}, {"messages": messages}):
            assert ask(served, "labels", n, **options).model == "big"
        assert ask(served, "labels", n, extra_body={"top_k": 20}).model != "big"
        streamed = [*ask(served, "labels", n, stream=True)]
        assert streamed[1].choices[0].delta.content == truth(request("labels", n))["content"]
    with proxy(url, take_over=0.9) as stricter:
        assert ask(stricter, "labels", n).model == "big"
        assert "calibrated only for 0.8" in stricter.status()["kinds"][0]["reason"]


def test_when_the_upstream_changes_the_kind_is_handed_back_and_learned_again(url, watching):
    name = kinds(url)["labels"]["name"]
    for start in (900, 910, 920):  # the audits' evidence outlasts a restart
        with proxy(url, flipped=True, audit_share=1) as served:
            assert {ask(served, "labels", n).model for n in range(start, start + 10)} == {"big"}
            if start == 920:
                eventually(lambda: kinds(url)["labels"]["state"] == "handed back")
    assert "agreement fell below 80%" in kinds(url)["labels"]["reason"]
    assert "too few calls" in ratoon.watch(database_url=url, **watching).waiting[name]
    capture(url, "labels", range(1000, 1250), lambda body: truth(body, flipped=True))
    assert [done.state for done in ratoon.watch(database_url=url, **watching).rounds] == [
        "promoted"
    ]
    with proxy(url, flipped=True) as served:
        answers = {n: ask(served, "labels", n) for n in range(900, 910)}
    assert name in {answer.model for answer in answers.values()}
    for n, answer in answers.items():
        assert answer.choices[0].message.content == truth(request("labels", n), True)["content"]


def test_after_a_sign_of_change_every_call_is_audited_for_a_while(url):
    def models(served, more=""):
        return [ask(served, "labels", n, more).model for n in range(900, 945)]

    with proxy(url) as served:
        assert set(models(served, " In French.")[19:]) == {"big"}
    with proxy(url, model="big") as elsewhere:
        answered = models(elsewhere)
    assert set(answered[:30]) == {"big"} != set(answered[30:])


def test_a_kind_that_is_sure_of_few_calls_any_more_is_handed_back(url, monkeypatch):
    monkeypatch.setattr(serving_module, "RECENT", 5)
    with proxy(url) as served:
        for n in range(6):
            ask(served, "labels", n, " far too long" * 200)
        eventually(lambda: "calls have changed" in kinds(url)["labels"]["reason"])


def test_a_prompt_that_comes_often_is_learned_and_counts_often():
    def seen(n):
        return Seen(str(n), datetime(2027, 1, 1, tzinfo=UTC), "", "", Choice(""), Note())

    for hot in "abcdefghij":
        lesson = Lesson.of([(hot if n % 2 else str(n), seen(n)) for n in range(1000)])
        assert hot in lesson.train
        assert 0.35 < sum(view == hot for view, _ in lesson.traffic) / len(lesson.traffic) < 0.65
        assert not lesson.train.keys() & {view for view, _ in lesson.unseen + lesson.pilot}
        assert not {*map(id, lesson.train.values())} & {id(call) for _, call in lesson.traffic}


def test_a_kind_that_only_a_forgotten_user_made_leaves_no_text(watching, tmp_path):
    file = tmp_path / "store.sqlite"
    capture(url := f"sqlite:///{file}", "labels", range(200), user="ada")
    [done] = ratoon.watch(database_url=url, **watching).rounds
    result = ratoon.forget(user="ada", database_url=url, runs=tmp_path)
    assert result.kinds == (done.name,)
    assert [version["name"] for version in result.summary()["versions"]] == [done.name]
    assert b"hot or cold" not in file.read_bytes()
    assert not kinds(url)


def test_too_few_calls_or_an_unsteady_upstream_stay_upstream_and_say_so(database_url, watching):
    draw = random.Random(0)
    capture(database_url, "labels", [*range(40)] * 2, lambda b: truth(b, draw.random() < 0.5))
    capture(database_url, "tool calls", range(20))
    result = ratoon.watch(database_url=database_url, **watching)
    listed = kinds(database_url)
    assert not result.rounds
    assert "disagrees with itself" in result.waiting[listed["labels"]["name"]]
    assert "too few calls to learn from: 20" in listed["tool calls"]["reason"]


def test_answers_that_cannot_be_learned_are_declined_and_not_tried_again(watching, tmp_path):
    url, draw = f"sqlite:///{tmp_path / 'store.sqlite'}", random.Random(0)
    capture(url, "labels", range(200), lambda body: truth(body, draw.random() < 0.5))
    [done] = ratoon.watch(database_url=url, **watching | {"steps": 2}).rounds
    assert done.state == "declined"
    assert not ratoon.watch(database_url=url, **watching).rounds
    assert "trained again after 100 more" in kinds(url)["labels"]["reason"]


@pytest.mark.parametrize("where", [(Registry, "promote"), (KindRounds, "_finish")])
def test_a_killed_round_ends_with_one_version(watching, tmp_path, monkeypatch, where):
    def die(*_, **__):
        raise Killed

    url = f"sqlite:///{tmp_path / 'store.sqlite'}"
    capture(url, "labels", range(200))
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(*where, die)
        ratoon.watch(database_url=url, **watching)
    [done] = ratoon.watch(database_url=url, **watching).rounds
    assert (done.number, done.state, kinds(url)["labels"]["version"]) == (1, "promoted", 1)


def test_free_text_is_taken_over_by_the_users_own_test(watching, tmp_path):
    url, file = f"sqlite:///{tmp_path / 'store.sqlite'}", tmp_path / "same.py"
    file.write_text("def same(prompt, local, upstream):\n    return local[:1] == upstream[:1]\n")
    capture(url, "free text", range(200))
    [done] = ratoon.watch(database_url=url, agreement=f"{file}:same", **watching).rounds
    assert done.state == "promoted"
    with proxy(url) as served:
        assert "need --agreement" in served.status()["kinds"][0]["reason"]
    with proxy(url, agreement=f"{file}:same") as served:
        assert done.name in {ask(served, "free text", n).model for n in range(900, 910)}


def test_forgetting_names_the_kinds_versions_and_leaves_them_serving(url, watching):
    with proxy(url) as served:
        ask(served, "labels", 900, user="late")
        assert not ratoon.forget(user="late", database_url=url).traces.versions
        named = ratoon.forget(older_than_days=1e-9, database_url=url).traces.versions
        assert [(v.version, v.status, v.certain) for v in named] == [(1, "live", True)] * 2
        assert not ratoon.watch(database_url=url, **watching).rounds
        assert {ask(served, "labels", n).model for n in range(901, 920)} & {v.name for v in named}


def test_an_overruled_answer_is_not_given_again_while_its_correction_waits(
    url, watching, monkeypatch
):
    monkeypatch.setattr(standing, "calls_needed", lambda *_: 1000)
    name = kinds(url)["labels"]["name"]
    with proxy(url) as served, Store(url) as store:
        answers = ((n, ask(served, "labels", n)) for n in range(900, 920))
        local = ((n, answer.id) for n, answer in answers if answer.model == name)
        (corrected, one), (bad, other), (good, third) = next(local), next(local), next(local)
        store.corrections.add(one, "corrected", "warm")
        store.corrections.add(other, "bad", is_test=True)
        store.corrections.add(third, "good")
        models = [ask(served, "labels", n).model for n in (corrected, bad, good)]
        assert models == ["big", "big", name]
        store.corrections.undo(other)
        assert ask(served, "labels", bad).model == name

    waiting = ratoon.watch(database_url=url, **watching).waiting[name]
    assert "1 correction waits for its next round, and until then the upstream" in waiting
    assert "too few calls to test another version on" in waiting


def test_corrections_outrank_the_upstream_whoever_answered(url, watching):
    name = kinds(url)["labels"]["name"]
    with proxy(url) as served:
        local = next(n for n in range(900, 920) if ask(served, "labels", n).model == name)
    capture(url, "labels", range(1000, 1100))
    right = {n: truth(request("labels", n), flipped=True)["content"] for n in (7, local, 8)}
    with Store(url) as store:
        for n, answer in [*right.items(), (9, "")]:
            [call] = store.calls.find(CallFilter(words=f"{n} whether"), 9)
            store.corrections.add(call, "corrected" if answer else "bad", answer, is_test=n == 8)

    [done] = ratoon.watch(database_url=url, **watching | {"steps": 100, "lr": 0.01}).rounds

    assert (done.name, done.state) == (name, "promoted")
    assert "3 of 3 corrections. It follows 0 of 1 kept for tests" in done.details["result"]
    with proxy(url, audit_share=1) as served:
        answers = {n: ask(served, "labels", n) for n in (7, local, 9, 10)}
    assert [answer.model for answer in answers.values()] == [name, name, "big", "big"]
    assert all(answers[n].choices[0].message.content == right[n] for n in (7, local))
    assert not ratoon.watch(database_url=url, **watching).rounds
    with Store(url) as store:
        reader = Reader(store, watching["output"])
        page = reader.read("/models", name)
        assert done.details["result"] in page.partition("History")[0]
        assert "is gone" not in page
        audited = store.calls.get(answers[10].id)
        assert audited.note["proposed"]["content"] in ("hot", "cold")
        assert len(store.calls.find(CallFilter(kind=name), 999)) > 300
