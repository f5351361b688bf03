"""A prompt that was trained on is found in any test, by whichever route it came."""

import json
from contextlib import closing
from datetime import timedelta

import pytest

import ratoon
from ratoon.core.progress import no_progress
from ratoon.core.seeds import fingerprint
from ratoon.core.task import EventLoop
from ratoon.evaluation import trained_on
from ratoon.evaluation.eval_sets import load_eval_set
from ratoon.evaluation.settings import EvalSetConfig
from ratoon.evaluation.trained_on import count_trained_on, read_trained_on, write_trained_on
from ratoon.store.captures import Capture
from ratoon.store.store import Store
from ratoon.tasks.builder import BuildContext
from tests.continual.watching import LONG_AGO, capture, one_round, settings_for
from tests.runs import code, write_jsonl
from tests.training.test_offline_runs import plan_of, window

PERU, CHILE = "What is the capital of Peru?", "What is the capital of Chile?"
LONG = "Leaving all that aside, which river of South America carries the most water?"
MORE = "Can you explain that in more detail?"
SHOUTED = [f"  q{number}\n" for number in range(20)]


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": "y"}]
    return messages


def count_met(problems, *weights):
    return count_trained_on(problems, read_trained_on(*weights))


def scored_by(**settings):
    with closing(EventLoop()) as loop:
        return load_eval_set(EvalSetConfig.read(settings), BuildContext(loop, no_progress)).problems


def record_of(settings, folder):
    write_trained_on(folder, plan_of(settings).trained_on)
    return folder


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        ([chat(PERU, system="Be brief.")], chat(" WHAT is the\ncapital  of peru ?", system="Hi")),
        ([chat(PERU, system=f"It is {n}:00.") for n in range(2)], chat(PERU)),
        ([chat(f"Q{n % 10}", system=f"Call {n}") for n in range(300)], chat("Q1")),
        ([chat(PERU, CHILE, "Q3")], chat(PERU)),
        ([chat(PERU, CHILE, "Q3")], chat(CHILE)),
        ([chat(PERU, CHILE, "Q3")], chat("Q3")),
        ([chat(PERU, "continue", "continue")], chat(PERU, "continue")),
        ([chat(PERU)], chat("Hello", PERU)),
        ([chat("Hi", LONG)], chat("Hello", LONG)),
        (
            [chat("Your move", system=f"Board {n}") for n in range(9)],
            chat("your move", system="board 1"),
        ),
        ([chat(system=PERU)], chat(system=PERU)),
    ],
)
def test_the_same_question_is_known(trained, tested):
    assert trained_on.trained_questions(trained) & trained_on.scored_questions(tested)


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        ([chat(PERU, system=LONG)], chat(CHILE, system=LONG)),
        ([chat(PERU, "continue"), chat("continue")], chat(CHILE, "continue")),
        ([chat(PERU, "continue"), chat(CHILE, "continue")], chat("continue")),
        ([chat(PERU, MORE)], chat(CHILE, MORE)),
        ([chat("Q1", LONG), chat("Q2", LONG)], chat("Q3", LONG)),
        ([chat("Hi"), chat("Hi", PERU)], chat("Hi", CHILE)),
        ([chat(PERU, LONG, "Q1"), chat(PERU, LONG, "Q2")], chat(PERU, LONG, "Q3")),
        (
            [chat("Your move", system=f"Board {n}") for n in range(9)],
            chat("Your move", system="Board 9"),
        ),
        ([chat(system=PERU)], chat(system=CHILE)),
        ([chat("Sort 1 23")], chat("Sort 12 3")),
    ],
)
def test_shared_instructions_and_stock_phrases_raise_no_alarm(trained, tested):
    assert not trained_on.trained_questions(trained) & trained_on.scored_questions(
        tested, answered=tested
    )


def logged(prompts):
    rows = [row for hour in range(len(prompts)) for row in window(hour)]
    for number, row in enumerate(rows):
        call = row["steps"][0]["llmCalls"][0] | {"userPrompt": prompts[number // 3]}
        row["steps"][0]["llmCalls"] = [call]
        row["windowId"] += fingerprint(prompts)
    return rows


def decided(text):
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "<action>STOP</action>"},
    ]


ROUTES = {
    "logs": ({"task": "logs"}, logged),
    "logs by prompt": ({"task": "logs", "method": "sft"}, logged),
    "chats": ({"task": "chat"}, lambda texts: [{"messages": chat(t, system="S")} for t in texts]),
    "prompts": (
        {"task": "chat", "reward": code("letters")},
        lambda texts: [{"prompt": text} for text in texts],
    ),
    "pairs": (
        {"task": "chat", "method": "dpo"},
        lambda texts: [{"prompt": text, "chosen": "y", "rejected": "n"} for text in texts],
    ),
    "labels": (
        {"task": "classify"},
        lambda texts: [{"text": t, "label": "yn"[n % 2]} for n, t in enumerate(texts)],
    ),
    "decisions": (
        {"task": "should-respond"},
        lambda texts: [{"messages": decided(text)} for text in texts],
    ),
}


def data_of(route, texts, folder):
    settings, rows = ROUTES[route]
    return settings | {"data": write_jsonl(folder / f"{fingerprint(texts)}.jsonl", rows(texts))}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_into_training_is_found_by_every_kind_of_test(route, tiny_model, tmp_path):
    plan = plan_of(data_of(route, [f"Q{n}" for n in range(20)], tmp_path) | {"model": tiny_model})
    write_trained_on(tmp_path, plan.trained_on)

    for kind in ROUTES:
        problems = scored_by(**data_of(kind, [*SHOUTED, "new", "fresh"], tmp_path))
        assert count_met(problems, tmp_path) == len(plan.problems["train"]), kind


def test_a_users_task_is_known_by_the_prompts_in_its_rows(sft_run, tmp_path):
    data = write_jsonl(tmp_path / "own.jsonl", [{"question": f"q{n}"} for n in range(40)])
    assert count_met(scored_by(task=code("counting"), data=data), sft_run.adapter) == 22


def test_each_answer_of_a_tested_conversation_counts_unless_it_is_context(tiny_model, tmp_path):
    texts = [f"{PERU} {n}" for n in range(20)]
    record_of(data_of("chats", texts, tmp_path) | {"model": tiny_model}, tmp_path)
    rows = [{"messages": chat(text, "Why?")} for text in texts]

    def count():
        return count_met(scored_by(data=write_jsonl(tmp_path / "t.jsonl", rows)), tmp_path)

    assert count() == 15
    for row in rows:
        row["messages"][1]["weight"] = 0
    assert count() == 0


def test_the_logs_beside_a_live_task_and_a_dataset_of_logs_are_recorded(tiny_model, tmp_path):
    logs = data_of("logs", [f"Q{n}" for n in range(20)], tmp_path)["data"]
    suite = scored_by(**data_of("prompts", SHOUTED, tmp_path))
    for mode in ("hybrid", "offline"):
        beside = {"task": code("counting"), "mode": mode, "data": logs, "model": tiny_model}
        assert count_met(suite, record_of(beside, tmp_path)) == 20

    file = ratoon.write_dataset(data=logs, format="preference", output=tmp_path / "pairs.jsonl")
    record_of({"data": file.output, "model": tiny_model}, tmp_path)
    assert count_met(suite, tmp_path) == 15
    assert count_met(scored_by(task="logs", data=logs, split="test"), tmp_path) > 0


def test_the_latest_logs_may_repeat_earlier_ones_but_a_fixed_test_may_not(tiny_model, tmp_path):
    logs = data_of("logs", ["Q0", "Q1"] * 10, tmp_path)
    plan = plan_of(logs | {"model": tiny_model})
    write_trained_on(tmp_path, plan.trained_on)
    ratoon.suites("saved", save=True, **logs, split="test")

    assert (len(plan.problems["test"]), plan.leaks) == (4, [])
    assert count_met(plan.problems["test"], tmp_path) == 0
    assert count_met(scored_by(**logs, split="test"), tmp_path) == 0
    assert count_met(scored_by(**logs, split="train"), tmp_path) == 15
    assert count_met(scored_by(suite="saved"), tmp_path) == 4
    apart = data_of("logs", ["Q0", "Q2"], tmp_path)["data"]
    assert len(plan_of(logs | {"model": tiny_model, "eval_data": apart}).problems["test"]) == 1


def test_a_runs_test_leaves_out_what_it_trains_on_and_eval_repeats_that(sft, chats, run, tmp_path):
    apart = data_of("chats", ["q1", "q2", "new", "fresh"], tmp_path)["data"]
    plan = plan_of(sft | {"eval_data": apart})

    assert [p.row["messages"][-1]["content"] for p in plan.problems["test"]] == ["new", "fresh"]
    assert plan.leaks[0].startswith("2 of the 4 test problems are left out")
    assert scored_by(task="chat", data=chats, eval_data=apart) == plan.problems["test"]
    with pytest.raises(ratoon.DataError, match="All 2 test problems are among those trained on"):
        plan_of(sft | {"eval_data": data_of("chats", ["q1", "q2"], tmp_path)["data"]})


def test_a_runs_test_leaves_out_what_its_starting_weights_met(sft, sft_run, chats, run):
    further = sft | {"adapter": sft_run.adapter, "eval_data": chats}
    further["data"] = write_jsonl(run.with_name("new.jsonl"), [{"prompt": "R", "response": "y"}])
    result = ratoon.train(**further, output=run)

    assert result.evidence.overall.n == 8
    assert "22 of the 30 test problems are left out" in result.warnings[0]
    assert "22 of the 30 test problems are left out" in result.report.read_text()
    assert len(plan_of(further | {"reset_adapter": True}).problems["test"]) == 30


def test_the_record_survives_checkpoints_a_resume_and_exports(sft, chats, run, tmp_path):
    ratoon.train(**sft, output=run)
    resumed = ratoon.train(output=run, resume=True, sft_steps=3)
    peft = ratoon.export_adapter(run, output=tmp_path / "peft").output
    merged = ratoon.export_adapter(run, format="merged", output=tmp_path / "merged").output
    (resumed.adapter / "trained_on.json").rename(tmp_path / "trained_on.json")
    again = ratoon.export_adapter(run, model=str(merged), format="merged", output="again").output

    problems = scored_by(**data_of("prompts", [f"q{n}" for n in range(30)], tmp_path))
    for folder in (tmp_path, peft, merged, again, *(run / "checkpoints").glob("step-*")):
        assert count_met(problems, folder) == 22


def test_watch_keeps_the_record_from_version_to_version(tiny_model, tmp_path):
    settings = settings_for(tiny_model, tmp_path) | {"steps": 1}
    store = {"database_url": settings["database_url"]}
    asked = [f"q{hour}.{number}" for hour in range(2) for number in range(3)]
    ratoon.suites("s", save=True, **data_of("prompts", [*asked, "new"], tmp_path), **store)

    for hour in range(2):
        capture(settings, hour, 20)
        done = one_round(settings, suite="s")
        assert done.state == "declined"
        assert f"trained on {3 * (hour + 1)} of the 7 problems" in done.details["reasons"][0]
        ratoon.promote(done.details["version"], force=True, **store)


def test_watch_is_not_stopped_by_traffic_that_repeats_itself(tiny_model, tmp_path):
    settings = settings_for(tiny_model, tmp_path) | {"steps": 1}
    for hour in range(2):
        with Store(settings["database_url"]) as store:
            for number in range(20):
                time = LONG_AGO + timedelta(hours=hour, seconds=number)
                call = Capture(messages=chat(PERU)[:1], reply="yn"[number % 2], time=time)
                store.captures.reward(number % 2, call=store.captures.add(call))
        done = one_round(settings)
        assert done.details["version"] == hour + 1
        assert not any("trained on" in reason for reason in done.details["reasons"])
        ratoon.promote(hour + 1, force=True, database_url=settings["database_url"])


def test_a_record_from_before_prompts_were_marked_still_matches(chats, tmp_path):
    """These are the marks of a chat that asks Q1, of a window of logs, and of a user's row."""
    marks = ["343a34d04ecd64f0", "48d031adf4624e54", "79f2fb94e97b2d58"]
    (tmp_path / "trained_on.json").write_text(json.dumps({"version": 1, "marks": marks}))
    logs = write_jsonl(tmp_path / "logs.jsonl", window(0) + window(1))
    rows = [{"question": f"Q{n % 6}", "id": n} for n in range(60)]

    assert count_met(scored_by(task="chat", data=chats), tmp_path) == 1
    assert count_met(scored_by(task="logs", data=logs), tmp_path) == 1
    own = scored_by(task=code("counting"), data=write_jsonl(tmp_path / "own.jsonl", rows))
    assert count_met(own, tmp_path) >= 1
