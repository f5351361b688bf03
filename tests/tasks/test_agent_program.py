"""Agents that are programs, run as real processes."""

import json
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import ratoon
from ratoon.core.backend import Sampling
from ratoon.core.episodes import Outcome, Problem
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop
from ratoon.rollout.player import Player
from ratoon.services import programs
from ratoon.tasks import agent
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import TaskConfig
from ratoon.tokens import Renderer
from tests.rollout.scripted import TOKENIZER, ScriptedSampler
from tests.runs import metrics, read_jsonl, write_jsonl
from tests.services.test_processes import family, is_alive
from tests.serving import eventually
from tests.tools import program

ROOT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("agent_program.py")
AGENT = shlex.join([sys.executable, "-S", str(SCRIPT)])
WORKS = "ask(); print(1)"


@pytest.fixture
def play(monkeypatch):
    """Plays an episode for each piece of code. Gives the episodes, and the player."""
    monkeypatch.setattr(programs, "DRAIN_SECONDS", 0.3)

    def play(*codes, script=lambda request: "ab", **settings):
        with closing(EventLoop()) as loop:
            config = TaskConfig.read({"agent": AGENT, **settings})
            task = config.build_task(BuildContext(loop, no_progress))
            sampler = ScriptedSampler(script)
            player = Player(task, sampler, Renderer(TOKENIZER), Sampling(99), 2000, loop)
            groups = player.play([Problem("p", {"code": code}) for code in codes], 1, seed=0)
        return [group.episodes[0] for group in groups], player

    return play


def assert_all_end(file):
    members = family(file)
    eventually(lambda: not any(map(is_alive, members)), 20)


def test_the_last_line_is_the_reward_in_any_of_its_forms(play):
    lines = {
        "-2.5e-1": Outcome(-0.25),
        "[1, 0.5]": Outcome(1.5, turn_rewards=(1, 0.5)),
        '{"reward": 1, "parts": {"polite": 0}}': Outcome(1, {"polite": 0}),
        "null": Outcome(None),
    }
    chatter = "ask(); ask(); print('7\\n' * 100_000); "
    episodes, _ = play(*(f"{chatter}print({line!r}, end='\\r\\n\\n')" for line in lines))

    assert [(e.error, e.outcome) for e in episodes] == [(None, one) for one in lines.values()]


def test_a_program_that_goes_wrong_loses_only_its_own_episode(play):
    faults = {
        "ask(); print(1); 1 / 0": "ended with code 1.*output ends:\n1\n.*ZeroDivisionError",
        "ask(); print(1); os.kill(os.getpid(), 9)": "killed by signal 9",
        "ask()": "printed no reward.*It printed nothing",
        "ask(); print(1); print('Done')": "printed no reward.*1\nDone$",
        "ask(); print('NaN')": "printed no reward",
        "ask(); print(json.dumps({'score': 1}))": "printed no reward",
        "ask(); os.write(1, b'\\xff' * 10**6)": "printed no reward",
        "ask(); print('[1, 2]')": "2 rewards for 1 turns",
        "print(1)": "never asked the model",
        "while True: ask()": r"over 3 times \(--agent-max-calls",
        "sys.exit(os.environ['OPENAI_API_KEY'])": r"ends:\n\*\*\*$",
    }
    (*lost, kept), _ = play(*faults, WORKS, agent_max_calls=3)

    assert (kept.error, kept.reward) == (None, 1)
    for episode, words in zip(lost, faults.values(), strict=True):
        assert episode.reward is None
        assert re.search(words, episode.error, re.DOTALL)
        assert len(episode.error) < 3000


def test_a_program_is_ended_with_all_that_it_started(play, tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "PATIENCE_SECONDS", 0.1)
    files = [tmp_path / name for name in "abc"]
    (stuck, left, done), _ = play(
        f"start_a_family({str(files[0])!r}); print('Thinking'); hang()",
        f"start_a_family({str(files[1])!r}, leaves_group=True); ask(); hang()",
        f"start_a_family({str(files[2])!r}); {WORKS}",
        agent_timeout=2,
    )

    assert re.search(r"did not end within 2 s \(--agent-timeout\).*\nThinking", stuck.error)
    assert (stuck.reward, left.reward, done.reward) == (None, None, 1)
    for file in files:
        assert_all_end(file)


def test_the_models_time_is_not_the_programs(play):
    def slowly(request):
        time.sleep(2.2)
        return "ab"

    (episode,), _ = play(WORKS, script=slowly, agent_timeout=2)
    assert episode.reward == 1


def test_a_model_that_fails_ends_the_programs(play, tmp_path):
    def broken(request):
        raise ratoon.ModelError("out of memory")

    with pytest.raises(ratoon.ModelError, match="out of memory"):
        play(f"start_a_family({str(tmp_path / 'pids')!r}); ask(); hang()", script=broken)
    assert_all_end(tmp_path / "pids")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_program_outlives_ratoon(tmp_path, number):
    script = f"""
import asyncio, os, signal
from ratoon.services.programs import started
async def play():
    family = "trap '' INT TERM; sleep 60 & echo $$ $! > pids; wait"
    async with started(["sh", "-c", family], b"", os.environ) as program:
        await program.exited
signal.signal({int(signal.SIGINT)}, signal.default_int_handler)
asyncio.run(play())
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as run:
        assert all(map(is_alive, family(tmp_path / "pids")))
        run.send_signal(number)
    assert_all_end(tmp_path / "pids")


def test_calls_that_come_at_different_moments_are_sampled_together(play, monkeypatch):
    monkeypatch.setattr(agent, "PATIENCE_SECONDS", 60)
    codes = [f"time.sleep({delay}); ask(); {WORKS}" for delay in (0, 0.4, 0)]

    _, player = play(*codes)
    assert [len(batch) for batch in player.sampler.batches] == [3, 3]

    _, player = play(*codes, agent_concurrency=2)
    assert [len(batch) for batch in player.sampler.batches] == [2, 2, 1, 1]
    assert pickle.loads(pickle.dumps(player.task)).problems("test")  # as for --workers


def test_a_program_gets_its_problem_and_nothing_of_the_users_openai_account(play, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "CUSTOM_HEADERS", "BASE_URL", "API_BASE"):
        monkeypatch.setenv(f"OPENAI_{name}", "the user's")
    monkeypatch.setenv("OPENAI_MODEL", "any")
    monkeypatch.setenv("no_proxy", ".lan")
    code = (
        "kept = {k: v for k, v in os.environ.items() if k.upper()[:3] in ('OPE', 'NO_')};"
        "ask(json.dumps([problem, kept])); print(1)"
    )
    (episode,), _ = play(code)

    problem, variables = json.loads(episode.messages[0]["content"])
    assert problem == {"id": "p", "seed": problem["seed"] % 2**31, "row": {"code": code}}
    assert "the user's" not in variables.values()
    assert (variables["OPENAI_MODEL"], variables["NO_PROXY"]) == ("any", ".lan,127.0.0.1")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--agent", "nodee agent.mjs"], "must begin with a program"),
        (["--agent", "sh 'a"], "is not a command"),
        (["--agent", "sh a --api-key k"], "keys in the environment"),
        (["--agent", "sh a", "--task", "trading"], "it is for --task agent"),
        (["--task", "agent"], "needs the command"),
    ],
)
def test_a_wrong_command_is_a_usage_error(cli, flags, words):
    finished = cli("eval", *flags)
    assert finished.code == 2
    assert words in finished.err


def test_a_file_of_problems_is_scored_and_kept_as_a_suite(cli, tiny_model, tmp_path):
    command = AGENT.replace(str(SCRIPT), str(shutil.copy(SCRIPT, tmp_path)))
    codes = [*(f"ask(); print({number})" for number in range(5)), "sys.exit('No \\x1b[2Jdata')"]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"code": code} for code in codes])
    model = ("--model", tiny_model, "--max-tokens", 2)

    direct = cli("eval", "--agent", command, "--data", data, *model, "--json")
    assert json.loads(direct.out)["score"] == 2
    assert "1 of 6 got no score" in direct.err
    assert "No \\x1b[2Jdata" in direct.err

    ratoon.suites("s", save=True, agent=command, data=data, max_tokens=2)
    assert ratoon.evaluate(suite="s", model=tiny_model, agent_concurrency=3).score == 2
    (tmp_path / SCRIPT.name).write_text("print(5)")
    with pytest.raises(ratoon.ConfigError, match="files of --agent"):
        ratoon.evaluate(suite="s", model=tiny_model)


def test_the_javascript_example_is_trained(tiny_model, run):
    command = [program("node", "Node.js"), str(ROOT / "examples" / "parcel_agent.mjs")]
    ratoon.train(
        agent=shlex.join(command),
        model=tiny_model,
        backend="cpu",
        precision="float32",
        output=run,
        steps=1,
        max_tokens=48,
        batch_size=1,
        group_size=2,
        eval_size=2,
        validate_every=0,
    )

    assert (metrics(run)[0]["unscored_share"], metrics(run)[0]["reward/told"]) == (0, 0)
    for rollout in read_jsonl(run / "rollouts.jsonl"):
        roles = [message["role"] for message in rollout["messages"]]
        assert roles == ["user", "assistant", "tool", "assistant"]
