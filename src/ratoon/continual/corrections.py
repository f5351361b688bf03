"""The rounds that teach a model its corrections, in turn with those that learn from rewards."""

import logging
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ratoon.backends.model import ModelSetup
from ratoon.backends.torch.hardware import release_memory
from ratoon.continual import correcting
from ratoon.continual.correcting import Target, following, measure
from ratoon.continual.rounds import BaseRounds, Decision, Rounds, is_of_corrections
from ratoon.continual.settings import WatchConfig
from ratoon.continual.watched import heartbeat, locked, round_config
from ratoon.core.backend import Tokens
from ratoon.core.episodes import Chat, Problem, Turn
from ratoon.core.errors import DataError
from ratoon.core.files import publishing
from ratoon.core.progress import Progress, counted
from ratoon.core.task import EventLoop
from ratoon.evaluation.eval_sets import load_suite
from ratoon.evaluation.sides import Weights, compare_on
from ratoon.evaluation.trained_on import (
    count_trained_on,
    read_trained_on,
    trained_questions,
    write_trained_on,
)
from ratoon.store.calls import CallFilter
from ratoon.store.corrections import Correction, answer_of, chat_of, digest, resolve
from ratoon.store.history import Version, used_corrections
from ratoon.store.ledger import Round
from ratoon.store.provenance import trajectory_marks
from ratoon.store.store import Store
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.logs.problems import prompt_key
from ratoon.tokens.constraints import to_classify
from ratoon.training import fitting
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)

_LATEST_CALLS, _ANCHORS, _ANCHOR_TOKENS = 500, 48, 32
"""So many of the latest calls' prompts are anchors, of which a quarter are held out."""

MOST_DRIFT = 0.5
"""In nats per token, on the held-out anchors. A version that drifts further is declined."""


class _Material(NamedTuple):
    """What a round reads."""

    taught: list[Correction]
    tests: list[Correction]
    others: dict[str, Tokens]
    """Uncorrected prompts, each by the id of a trajectory."""

    @property
    def marks(self) -> set[str]:
        corrected = (one.call.trajectory_id for one in (*self.taught, *self.tests))
        return trajectory_marks([*corrected, *self.others])


class CorrectionRounds(BaseRounds):
    """All of a model's rounds. One of corrections is due when the live version lacks some.

    That is checked again for each live version, since a later round may undo a correction. Such a
    round is short, so after a crash it begins again.
    """

    def __init__(self, of_rewards: Rounds, config: WatchConfig, store: Store, progress: Progress):
        super().__init__(config.name, config, store, progress)
        self._of_rewards = of_rewards
        self._settled: tuple[int, str | None] | None = None
        """A live version, and the digest of some corrections that call for no round on it."""
        self.refused: set[str] = set()

    def advance(self) -> Round | str:
        last, turns = self._last(), [super().advance, self._of_rewards.advance]
        if last and is_of_corrections(last) == bool(last.finished):
            turns.reverse()  # to finish an open round, or so that neither sort starves the other
        reasons = []
        for turn in turns[:1] if last and not last.finished else turns:
            if isinstance(news := turn(), Round):
                return news
            reasons.append(news)
        return " ".join(filter(None, reasons))

    def _begin(self, last: Round | None, loop: EventLoop) -> Round | str:
        state, taught = self._store.registry.state(self.name), self._corrections()[0]
        now = state.live, (made := digest(taught))
        if not made or now == self._settled:
            return ""
        if state.canary:
            used = used_corrections(self._store.registry.history(self.name))
            new = sum(one.key not in used for one in taught)
            return f"Waiting for the canary to end: {counted(new, 'correction')}." if new else ""
        rounds = self._store.ledger.rounds(self.name)
        earlier = [done.details for done in rounds if not done.details.get("freed")]
        if any(  # What was declined or rolled back is not trained again.
            details.get("corrections") == made
            and state.live in (details["parent"], details.get("version"))
            for details in earlier
        ):
            return ""
        setup = self._setup(state.live)
        material = self._material(setup, loop)
        targets = [_target(setup, one) for one in material.taught]
        followed, short = measure(setup.load(), targets) if targets else (0, [])
        release_memory()
        is_new = all(details.get("corrections") != made for details in earlier)
        if followed == len(targets) and not (short and is_new):
            self._settled = now
            return ""
        folder = self._new_folder(last.number + 1 if last else 1)
        details = {
            "output": str(folder),
            "parent": state.live,
            "corrections": made,
            "trajectories": len(targets),
            "read": sorted(material.marks),
        }
        with locked(folder):
            current = self._store.ledger.begin(self.name, (), "training", details | heartbeat())
            notice = "%s: round %d trains version %d on its corrections: %d."
            logger.info(notice, self.name, current.number, state.live, len(targets))
            return self._work(current, loop)

    def _decide(self, current: Round, loop: EventLoop) -> Decision:
        parent, registry = current.details["parent"], self._store.registry
        setup = self._setup(parent)
        if not (material := self._material(setup, loop)).taught:
            return Decision("failed", {"reasons": ["Its corrections are gone."]})
        weights = Path(current.details["output"]) / "adapter"
        shown, reasons = self._train(setup, material, weights)
        release_memory()
        data = {"task": "corrections", "path": None, "trajectories": len(material.taught)}
        version = registry.register(self.name, weights, str(setup.config.model), {"data": data})
        evidence = list(self._guards(version, parent, loop))
        reasons += [
            f"On the suite {found['suite']}, it is not shown to be as good as version {parent}."
            for found in evidence
            if found["verdict"] == "worse" or not found["interval"]
        ]
        kept = {"reasons": reasons, "evidence": evidence, "round": current.number} | shown
        if reasons:
            registry.decline(version, kept)
        else:
            registry.promote(version, against=parent, share=self._config.canary, details=kept)
        decision = self._recorded(current)
        assert decision
        return decision

    def _train(
        self, setup: ModelSetup[TrainConfig], material: _Material, weights: Path
    ) -> tuple[dict[str, Any], list[str]]:
        """Write the new weights. Returns what they do, and the reasons to decline them."""
        config, backend = setup.config, setup.load(setup.config)
        marks = read_trained_on(config.model, config.adapter)
        unseen = [one for one in material.tests if _mark(one) not in marks]
        self._store.calls.set_tested([one.call.id for one in unseen])
        targets, tests = (
            [_target(setup, one) for one in part] for part in (material.taught, unseen)
        )

        brief = replace(setup.sampling(0), max_tokens=_ANCHOR_TOKENS)
        anchors = correcting.anchors_for(backend, [*material.others.values()], brief)
        held_out, anchors = anchors[: len(anchors) // 4], anchors[len(anchors) // 4 :]
        followed, passed = (sum(following(backend, part)) for part in (targets, tests))
        lr = config.lr or fitting.learning_rate(config.optimizer, setup.capacity) / 4
        correcting.teach(backend, targets, anchors, lr, self._progress)
        learned, tried = following(backend, targets), following(backend, tests)
        follows, passes, drift = sum(learned), sum(tried), correcting.drift(backend, held_out)

        marks |= material.marks | {*map(_mark, material.taught)}
        marks |= trained_questions(one.chat.messages for one in material.taught)
        with publishing(weights) as draft:
            backend.export(draft)
            setup.renderer.save(draft)
            write_trained_on(draft, marks)

        result = f"It follows {follows} of {len(targets)} corrections, against {followed} before."
        tested = f"It passes {passes} of {len(tests)} kept for tests, against {passed} before."
        others = counted(len(held_out), "other prompt")
        moved = f"Its answers to {others} moved by {drift:z.2f} nats a token."
        faults = {
            result: follows < min(followed + 1, len(targets)),
            tested: passes < passed,
            moved: drift > MOST_DRIFT,
        }
        told = [result, *[tested] * bool(tests), *[moved] * bool(held_out)]
        each = zip([*material.taught, *unseen], learned + tried, strict=True)
        shown = {"result": " ".join(told), "follows": {one.key: does for one, does in each}}
        return shown, [fault for fault, holds in faults.items() if holds]

    def _guards(self, version: Version, parent: int, loop: EventLoop) -> Iterator[dict[str, Any]]:
        """A few corrections cannot be measurably better, so ``--suite`` too is only a guard."""
        registry, context = self._store.registry, BuildContext(loop, self._progress)
        live, new = (
            Weights(f"{self.name}@{number}", version.base, registry.adapter(self.name, number))
            for number in (parent, version.number)
        )
        for name in self._suites():
            suite = load_suite(name, self._config, context)
            found = compare_on(suite, live, new, self._store, loop, self._progress)
            gain = found.match.comparison
            yield {
                "role": "guard",
                "suite": name,
                "against": parent,
                "metric": found.metric,
                "difference": gain.gain.value,
                "interval": gain.gain.interval,
                "verdict": gain.verdict,
                "n": gain.n,
                "comparison": found.id,
            }

    def _recorded(self, current: Round) -> Decision | None:
        for change in self._store.registry.history(self.name):
            if change.details.get("round") == current.number:
                state = {"promote": "promoted", "canary": "canary"}.get(change.action, "declined")
                told = {name: change.details[name] for name in ("reasons", "result")}
                return Decision(state, told | {"version": change.version})
        return None

    def _finish(self, current: Round, state: str, details: dict[str, Any]) -> Round:
        shutil.rmtree(current.details["output"], ignore_errors=True)
        return super()._finish(current, state, details)

    def _setup(self, parent: int) -> ModelSetup[TrainConfig]:
        return ModelSetup(round_config(self._config, self._store.registry, parent, 0))

    def _suites(self) -> list[str]:
        return [*dict.fromkeys(filter(None, (self._config.suite, *self._config.guard)))]

    def _corrections(self) -> tuple[list[Correction], list[Correction]]:
        """Those to train on, and those for tests. Under ``--take-over``, they are their kind's."""
        made = self._store.corrections.current(self._config.served_by or self.name)
        own = [one for one in made if not one.call.note.get("level")]
        taught, tests = resolve((prompt_key(one.chat), one) for one in own)
        return [*taught.values()], [*tests.values()]

    def _material(self, setup: ModelSetup[TrainConfig], loop: EventLoop) -> _Material:
        taught, tests = self._corrections()
        corrected = {prompt_key(one.chat) for one in (*taught, *tests)}
        context = BuildContext(loop, self._progress)
        suites = [p for n in self._suites() for p in load_suite(n, self._config, context).problems]
        in_suites = {one.call.id for one in _asked_in(suites, taught)}
        tests += [one for one in taught if one.call.id in in_suites]
        taught = [one for one in taught if one.call.id not in in_suites]
        usable = ([one for one in part if self._is_usable(setup, one)] for part in (taught, tests))
        return _Material(next(usable), next(usable), self._other_prompts(setup, corrected))

    def _other_prompts(self, setup: ModelSetup[TrainConfig], known: set[str]) -> dict[str, Tokens]:
        calls, prompts = self._store.calls, dict[str, Tokens]()
        ids = calls.find(CallFilter(kind=self._config.served_by or self.name), _LATEST_CALLS)
        random.Random(0).shuffle(ids)
        for call in (call for call in calls.read(ids) if call.logged and len(prompts) < _ANCHORS):
            if (key := prompt_key(chat := chat_of(call, answer_of(call)))) not in known:
                known.add(key)
                with suppress(DataError):  # another prompt will do
                    prompts[call.trajectory_id] = _turn(setup, chat).prompt
        return prompts

    def _is_usable(self, setup: ModelSetup[TrainConfig], correction: Correction) -> bool:
        try:
            _target(setup, correction)
        except DataError as error:
            if (
                text := f"The correction of {correction.call.id} is not used: {error}"
            ) not in self.refused:
                self.refused.add(text)
                logger.warning("%s", text)
            return False
        return True


def _asked_in(problems: Sequence[Problem], some: Sequence[Correction]) -> list[Correction]:
    """The corrections whose questions are among the problems, found by halves as few are."""
    if not count_trained_on(problems, trained_questions(one.chat.messages for one in some)):
        return []
    if len(some) == 1:
        return [*some]
    half = len(some) // 2
    return _asked_in(problems, some[:half]) + _asked_in(problems, some[half:])


def _mark(correction: Correction) -> str:
    return f"correction:{prompt_key(correction.chat)}"


def _target(setup: ModelSetup[TrainConfig], correction: Correction) -> Target:
    labels, is_bad = setup.renderer.labels, correction.verdict == "bad"
    if labels and not is_bad and correction.answer["content"] not in labels:
        raise DataError("The model is a classifier, and the answer is none of its labels.")
    turn = _turn(setup, correction.chat)
    if is_bad and correction.call.logged.get("finishReason") == "length":
        turn = replace(turn, tokens=turn.tokens[:-1] or turn.tokens)  # It had no end token.
    return Target(turn, is_bad)


def _turn(setup: ModelSetup[TrainConfig], chat: Chat) -> Turn:
    """A chat's last answer, after the prompt that a server would give the model."""
    if setup.renderer.labels:
        chat = Chat((*to_classify(chat.messages[:-1]), chat.messages[-1]))
    turn = setup.renderer.turn(chat)
    if len(turn.prompt) + len(turn.tokens) > (most := setup.config.max_length):
        raise DataError(f"It is longer than {most} tokens (--max-length, or the model's context).")
    return turn
