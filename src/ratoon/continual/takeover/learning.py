"""A kind's rounds: train a small model on the upstream's answers, and calibrate it."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from ratoon.backends.settings import TuningConfig
from ratoon.backends.torch.hardware import release_memory
from ratoon.continual.rounds import BaseRounds, Decision
from ratoon.continual.settings import WatchConfig
from ratoon.continual.takeover.answers import PASS, Form, agree
from ratoon.continual.takeover.guarantee import Refrains, Threshold, Trial, find_threshold
from ratoon.continual.takeover.standing import Corrected, Lesson, Standing, promise
from ratoon.continual.takeover.student import MAX_LENGTH, Student, load_agreement
from ratoon.continual.takeover.traffic import (
    Kind,
    Seen,
    Terms,
    Traffic,
    asked_level,
    file_calls,
    survey,
)
from ratoon.continual.watched import heartbeat, locked
from ratoon.core.episodes import Chat, Outcome, Problem
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.progress import Progress
from ratoon.core.seeds import fingerprint
from ratoon.core.task import EventLoop, Policy, Split
from ratoon.evaluation.verdicts import level_of
from ratoon.formats.labelled import MAX_LABELS
from ratoon.rewards.judge import all_or_none
from ratoon.serve.local import open_beside
from ratoon.store.corrections import Correction
from ratoon.store.history import BASE, Version
from ratoon.store.ledger import Round
from ratoon.store.provenance import trajectory_marks
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.classify import ClassifyTask, LabelledTask
from ratoon.training.run import Run
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)

_PACE = ("steps", "epochs", "batch_size", "lr", "lr_scheduler", "warmup_steps", "save_every")
_SHOWN_TEST = 32
"""The run's own test is only for its report, since calibration decides."""
_MAX_TOKENS = 512
_AT_ONCE = 64
_LEAST_COPIES, _MOST_COPIES = 4, 32
"""Of a correction, which must outweigh its look-alikes. Together they may add a quarter."""
_FORM = TypeAdapter(Form)


class KindTask(LabelledTask):
    """From a call's view to its deciding values. If few values recur, they are labels."""

    def __init__(self, lesson: Lesson, form: Form) -> None:
        self.defaults = ClassifyTask.defaults
        self._targets = {view: form.target(call.choice) for view, call in lesson.train.items()}
        counts = Counter[str]()
        for view, target in self._targets.items():
            counts[target] += lesson.counts[view]
        usual = {target for target, count in counts.most_common(MAX_LABELS) if count > 1}
        usual |= {self._targets[view] for view in lesson.corrected}
        rare = sum(count for target, count in counts.items() if target not in usual)
        if form.sort == "labels" or rare <= 0.02 * counts.total():
            self._targets = {v: t if t in usual else PASS for v, t in self._targets.items()}
            self.labels = sorted({*self._targets.values(), PASS})
        self.max_tokens = min(max(map(len, self._targets.values())) * 2 + 8, _MAX_TOKENS)
        self._targets |= {view: form.target(call.choice) for view, call in lesson.pilot}
        copies = {view: lesson.counts[view].bit_length() for view in lesson.train}
        each = min(len(copies) // (4 * len(lesson.corrected) or 1), _MOST_COPIES)
        copies |= {
            view: max(each, copies[view], _LEAST_COPIES) for view in sorted(lesson.corrected)
        }
        self._splits = {"train": copies, "test": {view: 1 for view, _ in lesson.pilot}}

    def problems(self, split: Split) -> Sequence[Problem]:
        """A view that comes often is learned several times."""
        copies = self._splits.get(split, {})
        return [self._pose(view, copy) for view in copies for copy in range(copies[view])]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        reply = await policy(problem.row["messages"], labels=self.labels)
        return Outcome(float(agree(reply.text.strip(), problem.row["target"])))

    def _pose(self, view: str, copy: int) -> Problem:
        asked, target = {"role": "user", "content": view}, self._targets[view]
        return Problem(
            id=fingerprint([view, copy]),
            row={"messages": (asked,), "target": target},
            demonstration=Chat((asked, {"role": "assistant", "content": target})),
            label=target if self.labels else None,
        )


class Kinds:
    """Finds the kinds of a server that takes over calls, and keeps each one's rounds."""

    def __init__(self, config: WatchConfig, store: Store, progress: Progress, once: bool) -> None:
        self.config, self.store, self.progress, self.once = config, store, progress, once
        self.agreement = load_agreement(config)
        self._rounds: dict[str, KindRounds] = {}
        self._traffic, self._fresh_until = Traffic([], None, 0), 0.0
        self.surveyed = datetime.now(UTC)

    def rounds(self) -> list["KindRounds"]:
        """Surveying takes at most a twentieth of the time, however much traffic there is."""
        if (started := time.monotonic()) >= self._fresh_until:
            name = self.config.served_by or self.config.name
            self.surveyed = datetime.now(UTC)
            is_asked = asked_level(self.store, name)
            self._traffic = survey(self.store, name) if is_asked else Traffic([], None, 0)
            file_calls(self.store, self._traffic.kinds)
            self._fresh_until = started + 20 * (time.monotonic() - started)
        known, level = self._rounds, self._traffic.level
        self._rounds = {}
        for kind in self._traffic.kinds:
            rounds = self._rounds[kind.name] = known.get(kind.name) or KindRounds(kind.name, self)
            rounds.kind, rounds.level = kind, level
        return list(self._rounds.values())


class KindRounds(BaseRounds):
    """Each round trains from the base model, so a new version holds nothing that was forgotten.

    Its run's folder holds users' words, and is removed once the version is in the registry.
    """

    kind: Kind
    level: float | None

    def __init__(self, name: str, kinds: Kinds) -> None:
        super().__init__(name, kinds.config, kinds.store, kinds.progress)
        self._kinds = kinds

    def _begin(self, last: Round | None, loop: EventLoop) -> Round | str:
        standing, judges_text = self._standing(), bool(self._kinds.agreement)
        if next(standing.obstacles(judges_text=judges_text), None) is not None:
            return standing.in_words(judges_text=judges_text)
        polled = self._kinds.surveyed - timedelta(seconds=self._config.poll_seconds)
        recent = sum(call.time > polled for _, call in standing.answered)
        if not self._kinds.once and recent > 0.1 * len(standing.answered):
            return "Its calls are coming in fast, so training waits for more."
        lesson, folder = standing.lesson, self._new_folder(len(standing.rounds) + 1)
        corrected = (call.trajectory for call, _ in self.kind.corrections)
        details = {
            "corrections": standing.corrected.digest,
            "read": sorted(trajectory_marks(corrected)),
            "output": str(folder),
            "parent": BASE,
            "cumulative": True,
            "trajectories": len(lesson),
            "pattern": self.kind.pattern.model_dump(mode="json"),
            "level": self.level,
            "since": standing.since and standing.since.isoformat(),
            "until": standing.answered[-1][1].time.isoformat(),
        }
        if standing.last and not standing.has_grown and "version" in standing.last.details:
            # Only the level is new, so the same version is calibrated again.
            details |= {n: standing.last.details[n] for n in ("version", "until", "trajectories")}
        else:
            with suppress(DataError):  # Wrong settings cost no round. Unusable calls fail theirs.
                self._run(KindTask(lesson, standing.form), folder, loop)
        trained = {call.trajectory for call in lesson.train.values() if "version" not in details}
        new = trained - self._store.ledger.claimed(self.name)
        with locked(folder):
            current = self._store.ledger.begin(self.name, new, "training", details | heartbeat())
            notice = "%s: round %d learns from %d different calls."
            logger.info(notice, self.name, current.number, len(lesson))
            return self._work(current, loop)

    def _decide(self, current: Round, loop: EventLoop) -> Decision:
        standing, level = self._standing(), current.details["level"]
        until = datetime.fromisoformat(current.details["until"])
        answered = [(view, call) for view, call in standing.answered if call.time <= until]
        lesson = standing.corrected.overrule(Lesson.of(answered))
        if not (lesson.train and lesson.pilot and lesson.traffic):
            return Decision("failed", {"reasons": ["Its calls are gone."]})
        form = Form.of([call.choice for call in lesson.train.values()])
        task = KindTask(lesson, form)
        version, form = self._version(current, task, form, loop)
        corrected = standing.corrected
        self._store.calls.set_tested([one.call.id for one in corrected.tests.values()])
        tried, follows = loop.run(self._try(version, form, task.max_tokens, lesson, corrected))
        pilot, unseen, trials = tried
        details: dict[str, Any] = {"version": version.number, "n": len(trials)}
        judged = corrected.taught | corrected.tests
        by_key = {one.key: follows[view] for view, one in judged.items()}
        kept: dict[str, Any] = {"round": current.number, "follows": by_key}
        found = find_threshold(pilot, [trials, unseen], level, level_of(current.number))
        # New corrections are worth a smaller share.
        rival = (
            standing.terms
            if standing.terms and standing.terms.corrections == corrected.digest
            else None
        )
        if not found or (rival and found.share <= rival.threshold.share):
            reason = _why_declined(found, trials, level)
            result = " ".join([reason, *_followed(corrected, follows)])
            self._store.registry.decline(version, kept | {"reasons": [reason], "result": result})
            return Decision("declined", details | {"reasons": [reason]})
        refrains, calls = Refrains(), [call for _, call in answered]
        runs = [refrains.add(self.kind.slots(call)) for call in calls]
        terms = Terms(
            pattern=self.kind.pattern,
            form=form,
            level=level,
            threshold=found,
            max_tokens=task.max_tokens,
            refrains=[*map(max, zip(*runs, strict=True))],
            upstream=calls[-1].note.upstream,
            tokens=fmean(call.tokens for call in calls),
            seconds=fmean([call.note.seconds for call in calls if call.note.seconds] or [0]),
            corrections=corrected.digest,
            corrected={
                fingerprint(view): follows[view] and one.verdict != "bad"
                for view, one in corrected.taught.items()
            },
            learned=frozenset(key for key, does in by_key.items() if does),
        )
        result = " ".join([f"It {promise(terms)}", *_followed(corrected, follows)])
        kept |= {"terms": terms.model_dump(mode="json"), "result": result}
        self._store.registry.promote(version, against=standing.live, details=kept)
        return Decision("promoted", details | {"reasons": [], "result": result})

    def _recorded(self, current: Round) -> Decision | None:
        for change in self._store.registry.history(self.name):
            if change.details.get("round") == current.number:
                details = {"version": change.version, "reasons": change.details.get("reasons", [])}
                state = "promoted" if change.action == "promote" else "declined"
                result = change.details.get("result", "It answers the kind.")
                return Decision(state, details | {"result": result})
        return None

    def _finish(self, current: Round, state: str, details: dict[str, Any]) -> Round:
        shutil.rmtree(current.details["output"], ignore_errors=True)
        return super()._finish(current, state, details)

    def _standing(self) -> Standing:
        return Standing(self.kind, self.level, self._store)

    def _version(
        self, current: Round, task: KindTask, form: Form, loop: EventLoop
    ) -> tuple[Version, Form]:
        """The round's version, and the form that it was trained to write."""
        registry, folder = self._store.registry, Path(current.details["output"])
        if number := current.details.get("version"):
            version = registry.version(self.name, number)
            return version, _FORM.validate_python(version.details["form"])
        try:
            run = self._run(task, folder, loop)
        except ConfigError:
            logger.warning("Its calls or settings have changed, so the round begins afresh.")
            shutil.rmtree(folder, ignore_errors=True)
            run = self._run(task, folder, loop)
        adapter = run.execute().adapter
        release_memory()
        data = {"task": "upstream", "path": None, "trajectories": current.details["trajectories"]}
        details = {"data": data, "form": _FORM.dump_python(form, mode="json")}
        return registry.register(self.name, adapter, str(run.plan.config.model), details), form

    def _run(self, task: KindTask, folder: Path, loop: EventLoop) -> Run:
        stated = self._config.stated()
        given = {n: stated[n] for n in (*TuningConfig.model_fields, *_PACE) if n in stated}
        own = {"task": task, "output": folder, "eval_size": _SHOWN_TEST, "keep_checkpoints": 1}
        limits = {"max_tokens": task.max_tokens, "max_length": MAX_LENGTH}
        config = TrainConfig.read(given | own | limits)
        return Run(config, BuildContext(loop, self._progress), resume=RunFolder(folder).holds_run)

    async def _try(
        self, version: Version, form: Form, max_tokens: int, lesson: Lesson, corrected: Corrected
    ) -> tuple[list[list[Trial]], dict[str, bool]]:
        """Its tries at the pilot, the unseen calls and the traffic, made as a server would.

        With them comes, for each corrected view, whether it follows the correction.
        """
        adapter = self._store.registry.adapter(self.name, version.number)
        samples = lesson.pilot, lesson.unseen, lesson.traffic
        calls = [*{id(call): (view, call) for sample in samples for view, call in sample}.values()]
        trials: dict[int, Trial] = {}
        with closing(open_beside(self._config, MAX_LENGTH, model=version.base)) as weights:
            model = await weights.local(version.number, adapter)
            student = Student(model, form, max_tokens, self._kinds.agreement)
            for at in range(0, len(calls), _AT_ONCE):
                batch = calls[at : at + _AT_ONCE]
                tried = await all_or_none(_trial(student, view, call) for view, call in batch)
                trials |= {id(call): trial for (_, call), trial in zip(batch, tried, strict=True)}
                self._progress("Calibrating", len(trials), len(calls))
            follows = {
                view: await _follows(student, view, corrected, one)
                for view, one in (corrected.taught | corrected.tests).items()
            }
        return [[trials[id(call)] for _, call in sample] for sample in samples], follows


async def _follows(student: Student, view: str, corrected: Corrected, one: Correction) -> bool:
    if one.verdict != "bad":
        return (await _trial(student, view, corrected.answer(one))).agrees
    return not (await _trial(student, view, corrected.calls[one.call.id])).agrees


def _followed(corrected: Corrected, follows: Mapping[str, bool]) -> Iterator[str]:
    for views, which in ((corrected.taught, "corrections"), (corrected.tests, "kept for tests")):
        if views:
            yield f"It follows {sum(follows[view] for view in views)} of {len(views)} {which}."


async def _trial(student: Student, view: str, call: Seen) -> Trial:
    if not (attempt := await student.attempt(view)):
        return Trial(0.0, False)
    return Trial(attempt.confidence, await student.agrees(call.prompt, attempt, call.choice))


def _why_declined(found: Threshold | None, trials: Sequence[Trial], level: float) -> str:
    if found:
        return f"It would answer {found.share:.0%} of the calls, no more than the live version."
    return (
        f"It agreed with the upstream on {sum(t.agrees for t in trials):,} of {len(trials):,} "
        f"held-out calls, and no confidence can be shown to give {level * 100:g}%. It may need "
        "more calls or a larger --model, or the upstream may disagree with itself."
    )
