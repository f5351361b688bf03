"""Distillation against GRPO, in time to the same score: python benchmarks/distill.py TASK TEACHER

TASK is `dates`, which is to rewrite 5 March 2019 as 2019-03-05, or `phone`, the tool agent of the
examples. TEACHER is the folder of a run that taught it to SmolLM2-360M-Instruct, and is made first
if it does not exist.
"""

import argparse
import json
import random
import runpy
import tempfile
import time
from datetime import date, timedelta
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from measure import print_header, print_row

import ratoon
from ratoon.rollout.client import run_agent

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
AGENT = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tool_agent.py"))
SPLITS = {"test": slice(100), "validation": slice(200, 216), "train": slice(250, 4250)}
TIMED = {"model": STUDENT, "lr_scheduler": "constant", "save_every": 1, "keep_checkpoints": 1000}
DATES = {"lr": 1e-3, "warmup_steps": 2, "batch_size": 4, "group_size": 4, "validate_every": 2}
PHONE = {"optimizer": "muon", "lr": 4e-3, "warmup_steps": 0, "batch_size": 2, "validate_every": 1}
RUNS: dict[str, dict[str, dict[str, Any]]] = {
    "dates": {
        "sft": {"steps": 30, "batch_size": 8},
        "grpo": DATES | {"steps": 20, "kl_weight": 0},
        "distill": DATES | {"steps": 20},
        "sft+distill": DATES | {"teacher_limit": 32, "sft_steps": 8, "distill_steps": 2},
    },
    "phone": {
        "sft": {"steps": 8, "batch_size": 3, "lr": 1e-3},
        "grpo": PHONE | {"steps": 8, "group_size": 16, "kl_weight": 0},
        "distill": PHONE | {"steps": 4, "group_size": 8},
    },
}
"""The settings of each task's teacher, and the quickest that were found for each method."""


def likeness(reply: str, right: str) -> float:
    """Partial credit from 0 to 1, without which GRPO's first groups would all be tied."""
    return SequenceMatcher(None, reply.strip(), right).ratio()


class Dates(ratoon.Task):
    """No date is in two splits. Only the teacher is shown the answers."""

    reward_range = (0, 1)

    def __init__(self, *, with_answers: bool = False) -> None:
        self._with_answers = with_answers

    def problems(self, split: str) -> list[ratoon.Problem]:
        days = random.Random(0).sample(range(80 * 365), SPLITS["train"].stop)[SPLITS[split]]
        return [self._problem(date(1950, 1, 1) + timedelta(day)) for day in days]

    def _problem(self, day: date) -> ratoon.Problem:
        asked = {"role": "user", "content": f"Write as YYYY-MM-DD: {day.day} {day:%B %Y}"}
        answered = ratoon.Chat((asked, {"role": "assistant", "content": str(day)}))
        return ratoon.Problem(str(day), {"asked": asked}, answered if self._with_answers else None)

    async def play(self, problem: ratoon.Problem, policy: ratoon.Policy) -> float:
        return likeness((await policy([problem.row["asked"]])).text, problem.id)


def best_constant() -> tuple[str, float]:
    """The one reply that does best on training problems, and its score on the test."""
    train, test = ([p.id for p in Dates().problems(split)] for split in ("train", "test"))
    best = max(train[:400], key=lambda reply: fmean(likeness(reply, day) for day in train[:400]))
    return best, fmean(likeness(best, day) for day in test)


class Phone(ratoon.Task):
    """The example's agent. The demonstrations are a script's, and only the teacher sees them."""

    reward_range = (0, 1)

    def problems(self, split: str) -> list[ratoon.Problem]:
        numbers = range(SPLITS["train"].stop)[SPLITS[split]]
        return [ratoon.Problem(f"phone-{n}", demonstration=self._scripted(n)) for n in numbers]

    def _scripted(self, seed: int) -> ratoon.Chat:
        def call(name: str, **arguments: object) -> ratoon.Message:
            """Compact, as a forced call is."""
            text = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
            return {"role": "assistant", "content": f"<tool_call>{text}</tool_call>"}

        draw = random.Random(seed)
        person, number = draw.choice(AGENT["NAMES"]), draw.randrange(100, 1000)
        asked = {"role": "user", "content": f"Look up {person}, then dial the number."}
        found = {"role": "tool", "content": str(number)}
        messages = asked, call("lookup", person=person), found, call("dial", number=number)
        return ratoon.Chat(messages, tuple(AGENT["TOOLS"]))

    async def play(self, problem: ratoon.Problem, policy: ratoon.Policy) -> float:
        return float(await run_agent(partial(AGENT["phone"], problem), policy))


def curve(output: Path, **settings: Any) -> dict[int, tuple[float, float]]:
    """Train, and return the seconds so far and the score at each validation, which is not timed."""
    asking = []

    def clock(activity: str, *_: object) -> None:
        if activity == "Asking the teacher":
            asking.append(time.perf_counter())

    ratoon.train(output=output, eval_size=16, progress=clock, **TIMED, **settings)
    found, seconds = {}, asking[-1] - asking[0] if asking else 0.0
    for line in map(json.loads, (output / "metrics.jsonl").read_text().splitlines()):
        seconds += line["seconds/step"]
        if "validation/score" in line:
            found[line["step"]] = seconds, line["validation/score"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RUNS)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    own = {"task": Dates(), "max_tokens": 12} if arguments.task == "dates" else {"task": Phone()}
    common = own | {"backend": "cpu", "precision": "float32"}
    teacher, runs = arguments.teacher, RUNS[arguments.task]
    if not teacher.exists():
        lesson = runs["sft"] | {"method": "sft", "validate_every": 0, "eval_size": 20}
        lesson |= {"task": Dates(with_answers=True)} if arguments.task == "dates" else {}
        ratoon.train(model=TEACHER, output=teacher, **common | lesson)

    with tempfile.TemporaryDirectory() as folder:
        curves = {}
        taught = {"teacher": str(teacher), "database_url": f"sqlite:///{folder}/answers.sqlite"}
        for method in [*runs][1:]:
            settings = common | runs[method] | {"seed": arguments.seed}
            settings |= {} if method == "grpo" else taught
            curves[method] = curve(Path(folder, method), method=method, **settings)
        _, target = curves["grpo"][max(curves["grpo"])]
        print_header("Method", "Steps", "Seconds", "Validation", "Test")
        for method, points in curves.items():
            reached = [step for step, (_, score) in points.items() if score >= target]
            step = min(reached, default=max(points))
            seconds, score = points[step]
            weights = Path(folder, method, "checkpoints", f"step-{step:06d}")
            test = ratoon.evaluate(adapter=weights, **common).evaluation
            name = method if reached else f"{method}, short of GRPO's score"
            print_row(name, step, f"{seconds:.0f}", f"{score:.3f}", test.describe(test.estimate))
    if arguments.task == "dates":
        reply, score = best_constant()
        print_row(f"Always {reply}", "", "", "", f"{score:.3f}")


if __name__ == "__main__":
    main()
