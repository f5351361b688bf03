"""The step-by-step record, and what a resume makes of it."""

import json

import pytest

from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import RunError
from ratoon.training.journal import Journal


def group(text="hello", logprobs=(-1.0,)):
    messages = ({"role": "assistant", "content": text},)
    return Group(
        Problem("greet"), (Episode((Turn((1,), (2,), logprobs),), messages, Outcome(0.5)),)
    )


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts.jsonl"])
@pytest.mark.parametrize("resumed_at", [0, 2, 3])
def test_a_resume_drops_later_steps_and_a_torn_last_line(tmp_path, name, resumed_at):
    journal = Journal(tmp_path, 0)
    for step in (1, 2, 3):
        journal.record({"step": step}, [group()])
    with (tmp_path / name).open("a") as file:
        file.write('{"step": 4, "lo')

    resumed = Journal(tmp_path, resumed_at)
    resumed.record({"step": resumed_at + 1}, [group()])

    steps = list(range(1, resumed_at + 2))
    assert [line["step"] for line in read(tmp_path / name)] == steps
    assert [line["step"] for line in resumed.lines] == steps


def test_played_episodes_are_recorded_whatever_their_text_and_demonstrations_are_not(tmp_path):
    text = "a line\nbreak, a NUL \0 and half a pair \ud83d"

    Journal(tmp_path, 0).record({"step": 1}, [group(logprobs=None), group(text)])

    (rollout,) = read(tmp_path / "rollouts.jsonl")
    assert (rollout["problem"], rollout["group"], rollout["reward"]) == ("greet", 1, 0.5)
    assert rollout["messages"][0]["content"] == text


def test_rubbish_after_the_checkpoint_is_dropped_and_rubbish_before_it_is_named(tmp_path):
    path = tmp_path / "metrics.jsonl"
    text = '{"step": 1}\n\0\0\0\0: 2}\n{"step": 3}\n'
    path.write_text(text)

    with pytest.raises(RunError, match=r"metrics.jsonl:2 is damaged"):
        Journal(tmp_path, 3)
    assert path.read_text() == text
    assert Journal(tmp_path, 1).lines == [{"step": 1}]
