"""Distillation against GRPO, in time to the same score: python benchmarks/distill.py TEACHER

The task is to rewrite a date, such as 5 March 2019, as 2019-03-05. TEACHER is the folder of a run
that taught it to SmolLM2-360M-Instruct, and is made first if it does not exist.
"""

import argparse
import json
import random
import tempfile
import time
from datetime import date, timedelta
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean

from measure import print_header, print_row

import ratoon

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SPLITS = {"test": slice(200), "validation": slice(200, 250), "train": slice(250, 4250)}
COMMON = {"max_tokens": 12, "backend": "cpu", "precision": "float32"}
EVERY = 5
"""Steps between validations."""
TIMED = {
    "model": STUDENT,
    "lr_scheduler": "constant",
    "warmup_steps": 2,
    "validate_every": EVERY,
    "save_every": EVERY,
    "keep_checkpoints": 1000,
}
METHODS = {
    "grpo": {"steps": 40, "lr": 1e-3, "batch_size": 4, "group_size": 4, "kl_weight": 0},
    "distill": {"steps": 25, "lr": 1e-3, "batch_size": 4, "group_size": 4},
    "sft+distill": {
        "teacher_limit": 32,
        "sft_steps": 8,
        "sft_batch_size": 8,
        "sft_lr": 1e-3,
        "distill_steps": 5,
        "distill_lr": 2e-4,
        "distill_batch_size": 4,
        "group_size": 4,
    },
}


def likeness(reply: str, right: str) -> float:
    """Partial credit from 0 to 1, without which GRPO's first groups would all be tied."""
    return SequenceMatcher(None, reply.strip(), right).ratio()


class Dates(ratoon.Task):
    """No date is in two splits."""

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

    async def play(self, problem: ratoon.Problem, policy: ratoon.Policy) -> ratoon.Outcome:
        reply = (await policy([problem.row["asked"]])).text
        exact = float(reply.strip() == problem.id)
        return ratoon.Outcome(likeness(reply, problem.id), {"exact": exact})


def best_constant() -> tuple[str, float]:
    """The one reply that does best on training problems, and its score on the test."""
    train, test = ([p.id for p in Dates().problems(split)] for split in ("train", "test"))
    best = max(train[:400], key=lambda reply: fmean(likeness(reply, day) for day in train[:400]))
    return best, fmean(likeness(best, day) for day in test)


def curve(method: str, output: Path, **settings: object) -> dict[int, tuple[float, float]]:
    """Train, and return the seconds so far and the score at each validation.

    The teacher's answers count, as they are kept in a new store. Validation does not.
    """
    given = COMMON | TIMED | METHODS[method] | settings
    given["database_url"] = f"sqlite:///{output}.sqlite" if "teacher" in given else None
    asking = []

    def clock(activity: str, *_: object) -> None:
        if activity == "Asking the teacher":
            asking.append(time.perf_counter())

    ratoon.train(task=Dates(), method=method, output=output, progress=clock, **given)
    found, seconds = {}, asking[-1] - asking[0] if asking else 0.0
    for line in map(json.loads, (output / "metrics.jsonl").read_text().splitlines()):
        seconds += line["seconds/step"]
        if "validation/score" in line:
            found[line["step"]] = seconds, line["validation/score"]
    return found


def tested(weights: Path) -> list[str]:
    """The test's score with its interval, and the share of replies that are exactly right."""
    result = ratoon.evaluate(task=Dates(), adapter=weights, **COMMON).evaluation
    return [result.describe(result.estimate), f"{result.parts['exact'].value:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    teacher = arguments.teacher
    if not teacher.exists():
        lesson = {"method": "sft", "steps": 30, "batch_size": 8, "validate_every": 0}
        task = Dates(with_answers=True)
        ratoon.train(task=task, model=TEACHER, output=teacher, eval_size=20, **lesson, **COMMON)

    with tempfile.TemporaryDirectory() as folder:
        runs = {method: Path(folder, method) for method in METHODS}
        curves = {}
        for method, run in runs.items():
            taught = {} if method == "grpo" else {"teacher": str(teacher)}
            curves[method] = curve(method, run, seed=arguments.seed, **taught)
        _, target = curves["grpo"][max(curves["grpo"])]
        print_header("Run", "Steps", "Seconds", "Validation", "Test", "Exact")
        for method, points in curves.items():
            reached = [step for step, (_, score) in points.items() if score >= target]
            if not reached:
                print_row(f"{method}, at GRPO's final score", "never", "", "", "", "")
            rows = {max(points): "in the end"} | dict.fromkeys(reached[:1], "at GRPO's final score")
            for step, when in sorted(rows.items()):
                seconds, score = points[step]
                weights = runs[method] / "checkpoints" / f"step-{step:06d}"
                figures = step, f"{seconds:.0f}", f"{score:.3f}", *tested(weights)
                print_row(f"{method}, {when}", *figures)
    print_row("The teacher", "", "", "", *tested(teacher))
    reply, score = best_constant()
    print_row(f"Always {reply}", "", "", "", f"{score:.3f}", "")


if __name__ == "__main__":
    main()
