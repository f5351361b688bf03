"""Runs and stores for the dashboard to show, written by the code that writes real ones."""

from ratoon.backends.settings import ModelConfig
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.evaluation.compare_result import CompareResult, Latency, SideResult
from ratoon.evaluation.comparison import Match
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.suites import SavedSuite, add_run
from ratoon.store.captures import Capture
from ratoon.store.runs import RunFolder
from ratoon.training.journal import Journal
from ratoon.training.settings import TrainConfig


def begin_run(path, model="tiny", steps=4):
    """The journal of a run that has made no step."""
    path.mkdir(parents=True)
    config = TrainConfig(task="chat", method="grpo", model=model, grpo_steps=steps)
    RunFolder(path).describe("id", "problems", config.to_toml())
    return Journal(path, 0)


def make_step(journal, score, *groups, **metrics):
    line = {"step": len(journal.lines) + 1, "stage": "grpo", "avg_score": score}
    journal.record(line | metrics, groups)


def episode(reply, reward, prompt="Which crop?", error=None, **parts):
    answer = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
    messages = ({"role": "user", "content": prompt}, answer)
    return Episode((Turn((1,), (2,), (-1.0,)),), messages, Outcome(reward, parts), error)


def group(*episodes, problem="crop"):
    return Group(Problem(problem), episodes)


def evaluation(score, level="easy", error=None):
    """Two hundred problems at about this score, and with an ``error`` one that failed."""
    trials = [
        Trial(f"p{n}", score * (1 + (n % 3 - 1) / 10), level=level if n % 2 else "hard")
        for n in range(200)
    ]
    return Evaluation("mean reward", (*trials, *([Trial("p", None, error=error)] if error else [])))


def add_comparison(store, a="old", b="new", error=None):
    sides = [
        SideResult(name, name, evaluation(score, error=error), Latency(0.25, 0.75))
        for name, score in [(a, 0.5), (b, 0.8)]
    ]
    match = Match.of(sides[0].evaluation, sides[1].evaluation)
    result = CompareResult(*sides, match, {"task": "chat", "stop": [b]}, ())
    return store.evidence.add_comparison(result.record()).id


def add_suite(store, name, scores, policy="tiny"):
    problems = tuple(Problem(f"p{n}") for n in range(200))
    suite = SavedSuite("mean reward", problems, (), name, 0, {"task": "chat"}, (), False, "", "1")
    store.evidence.add_suite(name, suite.record())
    for score in scores:
        add_run(
            store, name, ModelConfig(model=policy), evaluation(score, policy), 0, baseline=False
        )


def add_version(store, name, folder, **details):
    """The next version of a model, whose files nothing loads."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text(str(len(store.registry.versions(name))))
    return store.registry.register(name, folder, "tiny", details)


def add_call(store, reward=None, **labels):
    call = Capture(messages=[{"role": "user", "content": "Hello"}], reply="Hi", **labels)
    store.captures.add(call)
    if reward is not None:
        store.captures.reward(reward, call=call.id)
