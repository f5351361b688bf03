"""Answering the kinds that are taken over, auditing the answers, and handing a kind back."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from jsonschema import Draft202012Validator
from referencing import Registry

from ratoon.continual.takeover.guarantee import Audit, Refrains
from ratoon.continual.takeover.student import MAX_LENGTH, Attempt, Student, load_agreement
from ratoon.continual.takeover.templates import view
from ratoon.continual.takeover.traffic import Tally, Terms, corrected_calls, read_asked, read_note
from ratoon.core.errors import describe
from ratoon.core.seeds import fingerprint
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import ChatRequest, Json
from ratoon.formats.json_text import parse_json
from ratoon.serve.calls import Call, Note
from ratoon.serve.kinds import PATIENCE_SECONDS, Overruled, Ready
from ratoon.serve.settings import ServeConfig
from ratoon.store.corrections import resolve
from ratoon.store.database import ConflictError
from ratoon.store.history import Change, State
from ratoon.store.records import KIND_INFIX
from ratoon.store.store import Store

if TYPE_CHECKING:
    from ratoon.serve.local import Weights

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60
PROBATION = 30
"""How many calls in a row are audited after a sign that the prompt or the upstream has changed."""
RECENT = 300
"""A kind is handed back if it is sure of a third as many of these latest views as it should be."""


@dataclass
class _Taken:
    """A kind that this server answers."""

    name: str
    version: int
    base: str
    terms: Terms
    student: Student
    audit: Audit
    overruled: Overruled
    refrains: Refrains = field(default_factory=Refrains)
    probation: int = 0
    was_sure: dict[int, bool] = field(default_factory=dict)
    """By the hash of each recent view."""
    fault: str | None = None
    """Why it is handed back. It stops answering at once, before the registry has heard."""

    def must_audit(self, slots: Sequence[str]) -> bool:
        runs = zip(self.refrains.add(slots), self.terms.refrains, strict=True)
        if any(run == max(20, 2 * usual) for run, usual in runs):
            self.probation = PROBATION
        self.probation -= 1
        return self.probation >= 0 or self.audit.is_suspicious

    def note_confidence(self, shown: str, is_sure: bool) -> None:
        self.was_sure[hash(shown)] = is_sure
        if len(self.was_sure) > RECENT:
            del self.was_sure[next(iter(self.was_sure))]
            if 3 * sum(self.was_sure.values()) < RECENT * self.terms.threshold.share:
                self.fault = "Its calls have changed: it is sure of few of the latest."

    def count(self, agrees: bool) -> None:
        self.audit.add(agrees)
        if self.audit.has_failed:
            self.fault = f"Audits show that agreement fell below {self.audit.level * 100:g}%."


class TakeOver:
    """A `Responder` for the kinds that `watch` has calibrated. For one event loop."""

    def __init__(self, config: ServeConfig, store: Store) -> None:
        self._config, self._store, self._level = config, store, config.take_over or 1.0
        self._upstream = fingerprint([config.saved()["upstream"], config.model])
        self._agreement = load_agreement(config)
        self._weights: dict[str, Weights] = {}
        self._taken: dict[str, _Taken] = {}
        self._idle: dict[str, Json] = {}
        """The state of each other kind that has versions, and the reason."""
        self._retry_at: dict[tuple[str, int], float] = {}
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._failed: dict[str, int] = defaultdict(int)
        self._earlier: list[Note] | None = None
        """The audits from before this server started."""

    def close(self) -> None:
        for weights in self._weights.values():
            weights.close()

    async def answer(self, call: Call) -> Ready | None:
        call.note.level, call.note.upstream = self._level, self._upstream
        started = time.perf_counter()
        kinds = [taken for taken in self._taken.values() if not taken.fault]
        if not (kinds and (found := await asyncio.to_thread(_recognise, call, kinds))):
            return None
        taken, request, prompt, slots = found
        note, terms = call.note, taken.terms
        note.kind, note.version = taken.name, taken.version
        # Drawn before the model is asked, so that these calls are a fair sample of all.
        is_drawn = taken.must_audit(slots) or random.random() < self._config.audit_share
        # A correction outranks the upstream, so it is not audited against it.
        follows = terms.corrected.get(fingerprint(shown := view(slots)))
        if await taken.overruled.holds(shown):
            follows = False
        note.is_drawn = is_drawn and follows is None
        least = 0.0 if follows else terms.threshold.confidence
        attempt = (
            None if follows is False else await self._attempt(taken, request, shown, least, note)
        )
        note.is_local = bool(attempt) and not note.is_drawn
        note.proposed = None if note.is_local else note.proposed
        note.tokens_saved = terms.tokens * note.is_local
        note.seconds_saved = terms.seconds * note.is_local - (time.perf_counter() - started)
        if attempt and note.is_drawn:
            call.audit = partial(self._audit, taken, prompt, attempt, note)
            return None
        self._tallies[taken.name].add(note)
        if not attempt:
            return None
        call.stand_apart()
        return Ready(taken.name, attempt.choice, attempt.usage, taken.version)

    def status(self) -> list[Json]:
        states = self._idle | {
            name: _state("handed back" if taken.fault else "taken over", taken.fault, taken.version)
            for name, taken in self._taken.items()
        }
        return [
            {"name": name, **state, **self._tallies[name].summary(), "failed": self._failed[name]}
            for name, state in states.items()
        ]

    async def refresh(self) -> None:
        """Record what was handed back, and follow the registry."""
        for taken in [taken for taken in self._taken.values() if taken.fault]:
            withdraw = partial(self._store.registry.withdraw, ends=State(taken.version))
            with suppress(ConflictError):  # another server, or a new version, came first
                await asyncio.to_thread(withdraw, taken.name, {"reasons": [taken.fault]})
                logger.warning("%s is handed back. %s", taken.name, taken.fault)
        histories = await asyncio.to_thread(self._histories)
        if self._earlier is None:
            self._earlier = await asyncio.to_thread(self._recount) if histories else []
        for name, history in histories.items():
            held, terms = self._taken.get(name), Terms.of_live(history)
            if not held or (held.version, held.terms) != (history[-1].live, terms):
                await self._adopt(name, history[-1], terms)

    async def _attempt(
        self, taken: _Taken, request: ChatRequest, shown: str, least: float, note: Note
    ) -> Attempt | None:
        """An answer that is confident enough to give. Any failure leaves the call upstream."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                attempt = await taken.student.attempt(shown)
            if attempt:
                note.confidence, note.proposed = attempt.confidence, attempt.choice.message
            is_sure = attempt and attempt.confidence >= least
            taken.note_confidence(shown, bool(is_sure))
            return attempt if attempt and is_sure and _fits(request, attempt.choice) else None
        except Exception as error:
            self._failed[taken.name] += 1
            logger.warning("%s failed, so the call is passed on: %s", taken.name, describe(error))
            return None

    async def _audit(
        self, taken: _Taken, prompt: str, attempt: Attempt, note: Note, upstream: Choice
    ) -> None:
        try:
            note.agrees = await taken.student.agrees(prompt, attempt, upstream)
        except Exception as error:
            note.agrees = False
            logger.warning("An audit failed, and counts as a disagreement: %s", describe(error))
        taken.count(note.agrees)
        self._tallies[taken.name].add(note)

    def _overruled(self, terms: Terms) -> set[str]:
        """The views with a bad mark or a right answer that the version has not learned."""
        made = [
            (view(slots), one)
            for seen, one in corrected_calls(self._store, self._config.name)
            if (slots := terms.pattern.slots(seen.signature, seen.prompt))
        ]
        taught, tests = resolve(made)
        learned = {shown for shown, one in (taught | tests).items() if one.key in terms.learned}
        return {shown for shown, one in made if one.verdict != "good"} - learned

    def _histories(self) -> dict[str, list[Change]]:
        registry, prefix = self._store.registry, self._config.name + KIND_INFIX
        found = {n: registry.history(n) for n in registry.names() if n.startswith(prefix)}
        return {name: history for name, history in found.items() if history}

    def _recount(self) -> list[Note]:
        calls = self._store.captures.latest(self._config.name)
        timed = sorted(((stored.time, read_note(stored)) for stored in calls), key=lambda t: t[0])
        for _, note in timed:
            if note.kind:
                self._tallies[note.kind].add(note)
        return [note for _, note in timed if note.agrees is not None]

    async def _adopt(self, name: str, last: Change, terms: Terms | None) -> None:
        live = last.live
        if old := self._taken.pop(name, None):
            await self._weights[old.base].unload(f"{name}@{old.version}")
        if not terms:
            state = "upstream" if last.action == "decline" else "handed back"
            self._idle[name] = _state(state, " ".join(last.details.get("reasons", ())))
        elif terms.level < self._level:
            self._idle[name] = _state("upstream", f"It is calibrated only for {terms.level:g}.")
        elif terms.form.sort == "free text" and not self._agreement:
            self._idle[name] = _state("upstream", "Its audits need --agreement.")
        elif time.monotonic() >= self._retry_at.get((name, live), 0):
            try:
                self._taken[name] = await self._load(name, live, terms)
                logger.info("Version %d of %s answers its calls.", live, name)
            except Exception as error:
                self._retry_at[name, live] = time.monotonic() + RETRY_SECONDS
                problem = f"Version {live} cannot be loaded: {describe(error)}"
                self._idle[name] = _state("upstream", problem)
                logger.warning("%s: %s", name, problem)

    async def _load(self, name: str, number: int, terms: Terms) -> _Taken:
        registry = self._store.registry
        base = (await asyncio.to_thread(registry.version, name, number)).base
        if base not in self._weights:
            self._weights[base] = await asyncio.to_thread(self._open, base)
        adapter = await asyncio.to_thread(registry.adapter, name, number)
        model = await self._weights[base].local(f"{name}@{number}", adapter)
        student = Student(model, terms.form, terms.max_tokens, self._agreement)
        await student.attempt("Hello")  # The first answer is the slowest.
        overruled = Overruled(self._store.corrections, partial(self._overruled, terms))
        taken = _Taken(name, number, base, terms, student, Audit(self._level), overruled)
        audits = [n for n in self._earlier or () if (n.kind, n.version) == (name, number)]
        for note in audits:
            taken.count(bool(note.agrees))
        if terms.upstream not in (None, self._upstream):
            taken.probation = PROBATION - sum(note.upstream == self._upstream for note in audits)
        return taken

    def _open(self, base: str) -> "Weights":
        from ratoon.serve.local import open_beside  # it loads torch, which a proxy does not need

        return open_beside(self._config, MAX_LENGTH, model=base)


def _state(state: str, reason: str | None, version: int | None = None) -> Json:
    return {"state": state, "reason": reason or None, "version": version}


def _recognise(
    call: Call, kinds: Sequence[_Taken]
) -> tuple[_Taken, ChatRequest, str, list[str]] | None:
    if asked := read_asked(call.note.asked or {}, call.body["messages"], call.said.tools):
        for taken in kinds:
            if slots := taken.terms.pattern.slots(asked.signature, asked.prompt):
                return taken, asked.request, asked.prompt, slots
    return None


def _fits(request: ChatRequest, choice: Choice) -> bool:
    """Whether an answer meets the request's schemas, on which a client may count."""
    schemas = {
        tool["function"]["name"]: tool["function"].get("parameters") for tool in request.tools
    }
    functions = [call["function"] for call in choice.tool_calls]
    checks = [(schemas[function["name"]], function["arguments"]) for function in functions]
    if request.reply_schema and not request.must_call:
        checks.append((request.reply_schema, choice.content))
    # With a registry of its own, the validator fetches no schema that a request refers to.
    return all(
        Draft202012Validator(schema or {}, registry=Registry()).is_valid(parse_json(text))
        for schema, text in checks
    )
