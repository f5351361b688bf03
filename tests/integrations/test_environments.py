"""Reasoning Gym, verifiers and TextArena, through the real packages."""

import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import ratoon
from ratoon.config import plugins
from ratoon.core.episodes import ToolCall
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop, Reply
from ratoon.integrations.environments.builder import read_arguments
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import TaskConfig
from tests.judges import endpoint
from tests.runs import metrics, read_jsonl

TASKSETS = Path(__file__).with_name("tasksets")
GUESSING = Path(__file__).parents[2] / "examples" / "guessing.py"
SUMS = "reasoning-gym:chain_sum"
SMALL_SUMS = ["max_terms=2", "max_digits=1"]
"""There are 200 of these."""


@pytest.fixture(autouse=True)
def _tasksets(monkeypatch):
    monkeypatch.syspath_prepend(TASKSETS)
    monkeypatch.setenv("PYTHONPATH", str(TASKSETS), prepend=os.pathsep)  # for tool servers


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop


@pytest.fixture
def build(loop):
    def build(task, *arguments, **settings):
        config = TaskConfig.read({"task": task, "env_arg": arguments, **settings})
        return config.build_task(BuildContext(loop, no_progress, is_training=True))

    return build


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return {"model": tiny_model, "backend": "cpu", "precision": "float32", "max_tokens": 3}


class Script:
    """A policy that gives these replies in turn, and keeps what it was asked."""

    def __init__(self, *replies):
        self.replies = iter(replies)

    async def __call__(self, messages, tools=(), **_):
        self.messages, self.tools = list(messages), tools
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        return Reply(reply) if isinstance(reply, str) else Reply("", (reply,))

    @property
    def read(self):
        return [message["content"] for message in self.messages]


def column(task, split, name):
    return [problem.row[name] for problem in task.problems(split)]


def test_arguments_are_json_or_text_and_nest():
    texts = ["a.b=1", "a.c=x=y", "max-terms=[1, 2]", "on=true", 'digits="7"', "a.b=2.5"]
    expected = {"a": {"b": 2.5, "c": "x=y"}, "max_terms": [1, 2], "on": True, "digits": "7"}
    assert read_arguments(texts) == expected


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("reasoning-gym:chain_sun", [], "no 'chain_sun'. It has chain_sum"),
        ("reasoning-gym", [], "reasoning-gym:NAME, verifiers:NAME"),
        (SUMS, ["--env-arg", "terms=2"], "takes no terms. It takes min_terms"),
        (SUMS, ["--env-arg", "min_terms=0"], "min_terms must be positive"),
        (SUMS, ["--env-arg", "min_terms"], "name=value"),
        (SUMS, ["--env-arg", "allow_negation=flase"], "allow_negation must be true or false"),
        (SUMS, ["--env-arg", "size=5"], "--env-problems"),
        (SUMS, ["--test-env-arg", "seed=0", "--env-problems", "9"], "none is left to train on"),
        ("trading", ["--env-arg", "a=1"], "it is for --task reasoning-gym:NAME or verifiers:NAME"),
        ("verifiers:quiz", ["--gym-prompt", "none"], "it is for --task reasoning-gym:NAME"),
        ("verifiers:absent", [], "must already be installed"),
        ("verifiers:quiz", ["--env-arg", "taskset.frist=1"], "frist"),
        ("verifiers:quiz", ["--env-arg", "taskset.runs_programs=true"], "agent.runtime.type"),
        ("verifiers:quiz", ["--env-arg", "agent.harness.id=bash"], "agent.runtime.type"),
        ("verifiers:duel", [], "one of the agents of verifiers:duel: left, right"),
        ("verifiers:duel", ["--env-arg", "right.client.base_url=http://127.0.0.1:9"], "model="),
    ],
)
def test_a_mistake_is_a_usage_error(cli, tiny_model, task, more, message):
    finished = cli("train", "--task", task, *more, "--model", tiny_model, "--dry-run")
    assert finished.code == 2
    assert message in " ".join(finished.err.split())


@pytest.mark.parametrize("extra", ["reasoning-gym", "verifiers"])
def test_a_missing_extra_names_its_fix(build, extra, monkeypatch):
    monkeypatch.setattr(plugins, "find_spec", lambda _: None)
    with pytest.raises(ratoon.ConfigError, match=rf"pip install 'ratoon\[{extra}\]'"):
        build(f"{extra}:any")


def test_a_generator_that_repeats_itself_has_each_question_once(build):
    task = build(SUMS, *SMALL_SUMS)
    splits = [column(task, split, "question") for split in ("train", "validation", "test")]
    assert list(map(len, splits)) == [144, 16, 40]
    assert len(set().union(*splits)) == 200


def test_switches_and_dates_are_read_from_text(build):
    def questions(*arguments):
        return column(build(*arguments, env_problems=10), "train", "question")

    off = questions(SUMS, "allow_negation=False")
    assert off == questions(SUMS) != questions(SUMS, "allow_negation=True")
    dates = ["min_date=2001-01-01", "max_date=2001-12-31", 'task_types=["date"]']
    assert all("2001" in text for text in questions("reasoning-gym:time_intervals", *dates))


def test_reasoning_gym_scores_the_tagged_answer_or_else_the_whole_reply(build, loop):
    from reasoning_gym.utils import SYSTEM_PROMPTS

    task = build(SUMS, *SMALL_SUMS, env_problems=20)
    problem = task.problems("test")[0]
    question, answer = problem.row["question"], problem.row["answer"]
    policy = Script(
        f"Not 99, but <answer>{answer}.0</answer>", f" {answer}\n", "<answer>x</answer>"
    )

    assert [loop.run(task.play(problem, policy)) for _ in range(3)] == [1, 1, 0]
    assert policy.read == [SYSTEM_PROMPTS["default"], question]
    bare = build(SUMS, *SMALL_SUMS, env_problems=20, gym_prompt="none")
    loop.run(bare.play(problem, policy := Script("")))
    assert policy.read == [question]


def test_a_scorer_that_runs_the_answer_is_warned_of(build, caplog):
    build(SUMS, env_problems=5)
    assert "sandbox" not in caplog.text
    build("reasoning-gym:spiral_matrix", env_problems=5)
    assert "runs the model's answers as Python" in caplog.text


def test_a_suite_of_an_environment_is_scored_until_its_problems_change(tiny, tmp_path, monkeypatch):
    from reasoning_gym.arithmetic import ChainSumDataset

    monkeypatch.chdir(tmp_path)
    ratoon.suites("s", save=True, task=SUMS, env_problems=20, gym_prompt="none", max_tokens=3)
    model = {name: value for name, value in tiny.items() if name != "max_tokens"}
    assert ratoon.evaluate(suite="s", **model).evaluation.n == 4

    monkeypatch.setattr(ChainSumDataset, "_generate_task", lambda *_: ("1 + 1", 2))
    with pytest.raises(ratoon.TaskError, match="lacks some of the suite's problems"):
        ratoon.evaluate(suite="s", **model)


def test_tasks_with_one_prompt_stay_in_one_split(build):
    task = build("verifiers:quiz", env_problems=100)
    train, test = (column(task, split, "number") for split in ("train", "test"))
    assert (len(train), len(test)) == (72, 20)
    assert not {*train} & {*test}


def test_the_environments_own_test_is_used_and_kept_from_training(build):
    task = build("verifiers:quiz", env_problems=40, test_env_arg="taskset.first=15")
    assert set(column(task, "test", "number")) == set(range(15, 35))
    assert max(column(task, "train", "number")) < 15


def test_verifiers_plays_the_turns_and_weighs_the_rewards(build, loop):
    task = build("verifiers:quiz", "taskset.first=7", env_problems=20)
    problem = next(p for p in task.problems("train") if p.row["number"] < 10)
    said = str(problem.row["number"])

    outcome = loop.run(task.play(problem, policy := Script("OK", said)))

    assert policy.read == ["Hi", f"Keep {said} in mind.", "OK", "Which was it?"]
    checksum = ord(said) % 10 / 10
    assert outcome.parts == {"right": 1, "checksum": checksum, "turns": 2}
    assert outcome.reward == 2 + checksum / 2


def test_a_limit_of_turns_ends_the_episode_with_a_score(build, loop):
    task = build("verifiers:quiz", "agent.max_turns=1", env_problems=20)
    assert loop.run(task.play(task.problems("test")[0], Script("OK"))).parts["turns"] == 1


def test_a_failure_is_no_score(build, loop):
    task = build("verifiers:quiz", env_problems=20)
    problem = task.problems("test")[0]
    with pytest.raises(ratoon.TaskError, match="cannot score that"):
        loop.run(task.play(problem, Script("OK", "boom")))
    with pytest.raises(ratoon.ServiceError, match="sampler is down"):
        loop.run(task.play(problem, Script(ratoon.ServiceError("The sampler is down."))))


def test_programs_run_where_the_user_says(build, loop):
    arguments = "taskset.runs_programs=true", "agent.runtime.type=subprocess"
    task = build("verifiers:quiz", *arguments, env_problems=20)
    assert loop.run(task.play(task.problems("test")[0], Script("a", "b"))).parts["ran"] == 1


def test_another_agent_is_played_by_its_own_endpoint(build, loop, monkeypatch):
    monkeypatch.setenv("PRIME_API_KEY", "for-another-host")

    def answer(request):
        choice = {"index": 0, "finish_reason": "stop"}
        choice["message"] = {"role": "assistant", "content": "ab"}
        head = {"id": "1", "object": "chat.completion", "created": 0, "model": request["model"]}
        return 200, head | {"choices": [choice]}

    with endpoint(answer) as (url, requests):
        task = build("verifiers:duel", f"right.client.base_url={url}", "right.model=rival")
        outcome = loop.run(task.play(task.problems("test")[0], Script("abcde")))

    assert outcome.reward == 3
    assert [request["model"] for request in requests] == ["rival"]
    assert "for-another-host" not in requests[0]["headers"]


def test_tools_are_called_past_the_tasks_guard_and_end_with_the_loop():
    before = set(psutil.Process().children())
    calls = [ToolCall("sums_double", {"number": number}) for number in (21, 1000)]
    policy = Script(*calls, ToolCall("halve", {}), "Done.")

    with closing(EventLoop()) as loop:
        config = TaskConfig.read({"task": "verifiers:doubling"})
        task = config.build_task(BuildContext(loop, no_progress))
        outcome = loop.run(task.play(task.problems("test")[0], policy))
        assert set(psutil.Process().children()) - before

    assert [tool["function"]["name"] for tool in policy.tools] == ["sums_double"]
    results = [message["content"] for message in policy.messages if message["role"] == "tool"]
    assert results == ["42", "Too large.", "There is no tool called halve."]
    assert outcome.reward == 3
    assert set(psutil.Process().children()) <= before


def test_a_run_on_verifiers_trains_both_turns_and_its_config_repeats_it(tiny, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    settings = {"steps": 2, "batch_size": 2, "group_size": 4, "eval_size": 2, "env_problems": 20}

    ratoon.train(task="verifiers:quiz", env_arg="taskset.first=3", **tiny, **settings, output=first)
    ratoon.train(first / "config.toml", output=again)

    assert [line["reward/turns"] for line in metrics(first)] == [2, 2]
    assert sum(line["train/successful_steps"] for line in metrics(first))
    assert [line["avg_score"] for line in metrics(again)] == [
        line["avg_score"] for line in metrics(first)
    ]


def test_the_example_plays_textarena_to_the_end(tiny, run):
    settings = {"steps": 1, "batch_size": 1, "eval_size": 2, "max_tokens": 8}

    ratoon.train(task=f"{GUESSING}:Guessing", **tiny | settings, output=run)

    episodes = read_jsonl(run / "rollouts.jsonl")
    assert all(0 < episode["reward"] <= 1 for episode in episodes)
    assert max(str(episode["messages"]).count("target number is") for episode in episodes) == 2
