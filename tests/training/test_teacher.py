"""Imitating a teacher, which is a script on loopback or a tiny model."""

import json
import threading
import time
from itertools import count

import pytest

import ratoon
from ratoon.backends.torch.backend import TorchBackend
from ratoon.services import openai_server
from ratoon.store.store import Verdicts
from ratoon.tokens import Renderer
from ratoon.training.teacher import LocalTeacher
from tests.families import template
from tests.judges import endpoint
from tests.runs import weights, write_jsonl

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
SPENT = 429, {"error": {"message": "Pay.", "code": "insufficient_quota"}}


def says(content, finish_reason="stop", **fields):
    message = {"content": content, **fields}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


def asked(request):
    return request["messages"][-1]["content"]


@pytest.fixture
def prompts(sft, tmp_path, monkeypatch):
    """Settings with 20 prompts that have no answer, one of them twice, and one that has."""
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"Q{n}"} for n in (0, *range(20))] + [{"prompt": "Own", "response": "no"}]
    return sft | {"data": write_jsonl(tmp_path / "prompts.jsonl", rows), "steps": 1}


def test_answers_are_paid_for_once_and_the_result_says_whose_they_are(prompts, run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("RATOON_TEACHER_KEY", "sk-for-teacher")
    with endpoint(lambda _: says("yes")) as (url, requests):
        settings = prompts | {"teacher": f"{url}#big"}
        assert (ratoon.dry_run(**settings).teacher_calls, requests) == (20, [])
        result = ratoon.train(**settings, output=run)
        assert ratoon.dry_run(**settings | {"max_tokens": 9, "seed": 1}).teacher_calls == 0
    assert sorted(map(asked, requests)) == sorted(f"Q{n}" for n in range(20))
    assert {request["authorization"] for request in requests} == {"Bearer sk-for-teacher"}
    assert result.after < result.before
    assert "answers are the teacher's" in result.evidence.conclusion
    assert "agreement with the teacher" in result.report.read_text()
    assert "sk-for" not in (run / "config.toml").read_text()

    before = weights(run)
    ratoon.train(output=run, resume=True, steps=2)  # with the server gone
    assert weights(run) != before


def test_a_useless_teacher_is_given_up_and_only_other_weights_are_asked_anew(prompts, caplog):
    cards, totals = [], []
    with endpoint(lambda _: says(""), cards) as (url, requests):
        for root in (None, "first", None, "first", "second", "first"):
            cards[:] = [{"id": "big", "root": root}] if root else []
            with pytest.raises(ratoon.DataError, match=r"first 16 answers(.|\n)*is empty"):
                ratoon.train(**prompts, teacher=f"{url}#big", teacher_concurrency=1)
            totals.append((len(requests), caplog.text.count("lists other weights")))
    paid = totals[0][0]
    assert paid <= 16
    assert totals == [(paid, 0)] * 4 + [(2 * paid, 1), (2 * paid, 2)]


@pytest.mark.parametrize(
    ("name", "arguments", "reasons"),
    [("qwen3", {}, True), ("qwen3", {"enable_thinking": False}, False), ("llama3_1", {}, False)],
)
def test_only_what_the_students_template_can_write_is_imitated(
    prompts, tmp_path, monkeypatch, caplog, name, arguments, reasons
):
    def answer(request):
        calls = [{"function": {"name": "add", "arguments": "{}"}}] * 2 * (asked(request) == "Q7")
        return says("yes", reasoning_content="Hmm", tool_calls=calls)

    imitated, turn = [], Renderer.turn
    monkeypatch.setattr(Renderer, "turn", lambda r, chat: imitated.append(chat) or turn(r, chat))
    caplog.set_level("INFO", "ratoon")
    (tmp_path / "own.jinja").write_text(template(name))
    rows = [{"prompt": f"Q{n}", "tools": [TOOL]} for n in range(10)]
    own = {"data": rows, "chat_template": "own.jinja", "chat_template_args": arguments}
    with endpoint(answer) as (url, _):
        result = ratoon.train(**prompts | own, teacher=f"{url}#big")
    assert {"reasoning_content" in chat.messages[-1] for chat in imitated} == {reasons}
    assert caplog.text.count("reasoning is not imitated") == (not reasons)
    assert ["only one tool call" in text for text in result.refused] == [True] * (name != "qwen3")


@pytest.mark.parametrize("failure", [SPENT, (401, "Who?")], ids=["quota", "key"])
def test_a_failure_loses_no_answer_even_of_those_under_way(prompts, failure):
    together, paid, arrivals = threading.Barrier(4), [], count()

    def answer(request):
        if next(arrivals) >= 4 or together.wait(30) == 0:
            return failure
        time.sleep(0.2)  # so that the failure arrives first
        paid.append(request)
        return says("yes")

    with endpoint(answer) as (url, _):
        settings = prompts | {"teacher": f"{url}#big", "teacher_concurrency": 4}
        with pytest.raises(ratoon.ServiceError, match="answers so far are kept"):
            ratoon.train(**settings)
    assert len(paid) == 3
    assert ratoon.dry_run(**settings).teacher_calls == 17


def test_a_server_that_always_fails_is_given_up(prompts, monkeypatch):
    monkeypatch.setattr(openai_server, "RETRIES", 0)
    with endpoint(lambda _: (500, "down")) as (url, requests):
        settings = prompts | {"teacher": f"{url}#big", "teacher_concurrency": 1}
        with pytest.raises(ratoon.ServiceError, match="down"):
            ratoon.train(**settings)
    assert len(requests) == 16


def test_nothing_more_is_paid_for_once_answers_cannot_be_kept(prompts, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(Verdicts, "put", full)
    with endpoint(lambda _: says("yes")) as (url, requests), pytest.raises(OSError, match="space"):
        ratoon.train(**prompts, teacher=f"{url}#big", teacher_concurrency=1)
    assert len(requests) == 1


def test_unfit_answers_are_named_and_left_out_and_a_rate_limit_is_waited_for(prompts, monkeypatch):
    monkeypatch.setattr(openai_server, "RETRIES", 0)
    monkeypatch.setattr(openai_server, "_backoff", lambda _: 0)
    odd = {
        "Q1": says("ye", "length"),
        "Q2": says(" "),
        "Q3": says("ye", "content_filter"),
        "Q4": (400, "too long"),
        "Q5": (429, "slow down"),
    }
    with endpoint(lambda request: odd.pop(asked(request), says("yes"))) as (url, _):
        settings = prompts | {"teacher": f"{url}#big"}
        result = ratoon.train(**settings)
    causes = {text.split(":")[1]: text for text in result.refused}
    assert sorted(causes) == ["3", "4", "5", "6"]
    for line, cause in zip("3456", ("cut off", "empty", "cut off", "too long"), strict=True):
        assert cause in causes[line]
    assert "4 of the 21 problems" in result.warnings[-1]
    assert ratoon.dry_run(**settings).teacher_calls == 1
    assert ratoon.dry_run(**settings | {"max_tokens": 9}).teacher_calls == 3


def test_texts_are_labelled_and_a_classifier_then_labels_them_for_another(
    cli, tiny_model, tmp_path, monkeypatch
):
    (tmp_path / "texts.csv").write_text("text\n" + "".join(f"Text {n}\n" for n in range(20)))
    flags = "train", "--data", "texts.csv", "--model", tiny_model, "--steps", 1
    labels = {"Text 0": "maybe"} | {
        f"Text {n}": "**Spam.**" if n % 2 else "ham" for n in range(1, 20)
    }
    with endpoint(lambda request: says(labels[asked(request)])) as (url, requests):
        assert "--labels" in cli(*flags, "--teacher", f"{url}#big").err
        given = *flags, "--teacher", f"{url}#big", "--labels", "spam,ham,tea"
        dry = cli(*given, "--dry-run")
        assert "not yet kept: 20" in dry.out
        assert "--columns text=text." in dry.err
        assert "not learned" not in dry.err
        summary = json.loads(cli(*given, "--output", "first", "--json").out)
    assert "ham\nspam" in requests[0]["messages"][0]["content"]
    assert ["'maybe' is none of the labels" in text for text in summary["refused"]] == [True]
    assert summary["warnings"][-1].endswith("not learned: 'tea'.")
    assert summary["stages"][-1]["confusion"].keys() <= {"ham", "spam", "tea"}
    assert summary["caveat"].startswith("All the test's")

    def watched(teacher, requests):
        told.add("ham\nspam" in teacher._model.renderer.decode(requests[0].prompt))
        return sample(teacher, requests)

    told, sample = set(), LocalTeacher._sample
    monkeypatch.setattr(LocalTeacher, "_sample", watched)
    cli(*flags, "--teacher", tiny_model, "--labels", "spam,ham")
    assert told == {True}
    told.clear()
    second = ratoon.train(data="texts.csv", model=tiny_model, steps=1, teacher="first")
    assert told == {False}
    assert {trial.label for trial in second.evidence.last.trials} <= {"ham", "spam", "tea"}
    assert not second.refused
    monkeypatch.setattr(TorchBackend, "__init__", None)
    assert ratoon.dry_run(data="texts.csv", model=tiny_model, teacher="first").teacher_calls == 0


def test_an_episode_with_tools_goes_on_from_its_kept_turns(sft, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)

    async def add(problem, policy):
        messages = [{"role": "user", "content": f"Add {problem.seed}"}]
        first = await policy(messages, [TOOL])
        await policy([*messages, first.message, {"role": "tool", "content": "7"}], [TOOL])

    def answer(request):
        if asked(request) != "7":
            call = {"id": "a", "function": {"name": "add", "arguments": "{}"}}
            return says(None, "tool_calls", tool_calls=[call])
        return failures.pop() if failures else says("Seven")

    failures = [(401, "Who?")]
    with endpoint(answer) as (url, requests):
        own = {"task": add, "data": None, "eval_size": 2, "steps": 1, "test_by_teacher": True}
        teacher = {"teacher": f"{url}#big", "teacher_limit": 3, "teacher_concurrency": 1}
        settings = sft | own | teacher
        dry = ratoon.dry_run(**settings)
        assert (dry.teacher_calls, dry.teacher_may_get_more) == (2 * (3 + 2 + 2), True)
        with pytest.raises(ratoon.ServiceError):
            ratoon.train(**settings)
        result = ratoon.train(**settings)
    assert len(requests) == 14 + 1
    assert "left out" not in caplog.text
    _, called, returned = requests[2]["messages"]
    assert called["tool_calls"][0]["id"] == returned["tool_call_id"]
    assert result.evidence.last.metric == "loss per token"
    assert json.loads((result.output / "metrics.jsonl").read_text())["num_samples"] == 3 * 2
