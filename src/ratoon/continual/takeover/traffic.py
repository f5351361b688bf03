"""The latest captured calls, grouped into kinds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from ratoon.continual.takeover.answers import Form, Style
from ratoon.continual.takeover.guarantee import Threshold
from ratoon.continual.takeover.templates import Template, find_templates, flatten, view
from ratoon.core.errors import DataError
from ratoon.core.seeds import fingerprint
from ratoon.formats.chat_completions import Choice, read_choices
from ratoon.formats.chat_requests import ChatRequest, Json, read_request
from ratoon.serve.calls import Note
from ratoon.store.captures import StoredCall
from ratoon.store.corrections import Correction
from ratoon.store.history import BASE, Change
from ratoon.store.records import KIND_INFIX
from ratoon.store.store import Store

MAX_PROMPT_CHARS = 200_000
MOST_KINDS = 50
_SAMPLE, _SAMPLE_CHARS = 2000, 5_000_000
"""Templates are found in this many prompts. Those that fit none of them are sampled again."""


class Pattern(BaseModel, frozen=True):
    """What makes a call one of a kind."""

    signature: str
    """A hash of the model that is asked, the tools and the format."""
    template: Template

    def slots(self, signature: str, prompt: str) -> list[str] | None:
        return self.template.slots(prompt) if signature == self.signature else None


class Terms(BaseModel, frozen=True):
    """The terms on which a version answers a kind, which are kept with its promotion."""

    pattern: Pattern
    form: Form
    level: float
    threshold: Threshold
    max_tokens: int
    refrains: list[int]
    """The longest run in training, at each slot's opening and at its end."""
    upstream: str | None = None
    tokens: float
    seconds: float
    """The upstream's means for a call."""
    corrections: str | None = None
    """The digest of those that the version was trained on."""
    corrected: dict[str, bool] = {}
    """By the hash of each view that was corrected, whether the version gives the right answer."""
    learned: frozenset[str] = frozenset()
    """The keys of the corrections that it follows, tests among them."""

    @classmethod
    def of_live(cls, history: Sequence[Change]) -> Self | None:
        live = history[-1].live if history else BASE
        kept = (change.details.get("terms") for change in history[::-1] if change.version == live)
        return next(map(cls.model_validate, filter(None, kept)), None)


class Asked(NamedTuple):
    request: ChatRequest
    signature: str
    prompt: str


def read_asked(fields: Json, messages: object, tools: object) -> Asked | None:
    """A live or a captured call, unless it asks for what no small model could give."""
    try:
        request = read_request(fields | {"messages": messages, "tools": tools or None})
    except DataError:
        return None
    if request.n > 1 or len(prompt := flatten(request.messages)) > MAX_PROMPT_CHARS:
        return None
    shaping = [fields.get("model"), request.tools, request.reply_schema, request.stop]
    return Asked(request, fingerprint(shaping), prompt)


@dataclass(frozen=True)
class Seen:
    """A captured call."""

    trajectory: str
    time: datetime
    signature: str
    prompt: str
    choice: Choice
    note: Note
    id: str = ""
    filed_under: str = ""
    """The kind by which the dashboard finds it."""

    @property
    def tokens(self) -> int:
        """As the upstream counted them, or else at four characters each."""
        return self.note.tokens or (len(self.prompt) + len(self.choice.content)) // 4


@dataclass
class Tally:
    """What taking over has saved, and how the latest version has done."""

    version: int | None = None
    calls: int = 0
    local: int = 0
    audits: int = 0
    agreed: int = 0
    tokens_saved: float = 0.0
    seconds_saved: float = 0.0

    def add(self, note: Note) -> None:
        if note.version != self.version:
            self.version, self.calls, self.local, self.audits, self.agreed = (
                note.version,
                0,
                0,
                0,
                0,
            )
        self.calls += 1
        self.local += note.is_local
        self.audits += note.agrees is not None
        self.agreed += bool(note.agrees)
        self.tokens_saved += note.tokens_saved
        self.seconds_saved += note.seconds_saved

    def summary(self) -> Json:
        return {
            "answered": self.local,
            "share": self.local / self.calls if self.calls else None,
            "audits": self.audits,
            "agreement": self.agreed / self.audits if self.audits else None,
            "tokens_saved": round(self.tokens_saved),
            "seconds_saved": round(self.seconds_saved, 1),
        }


@dataclass
class Kind:
    """A recurring sort of call, and its calls, oldest first."""

    name: str
    """In the registry and the ledger."""
    pattern: Pattern
    calls: list[Seen] = field(default_factory=list)
    corrections: list[tuple[Seen, Correction]] = field(default_factory=list)
    """Oldest first, and of calls of any age."""

    def slots(self, call: Seen) -> list[str]:
        return self.pattern.template.slots(call.prompt) or []

    @cached_property
    def answered(self) -> list[tuple[str, Seen]]:
        """The calls that the upstream answered, with their views. Others need a correction."""
        return [(view(self.slots(call)), call) for call in self.calls if not call.note.is_local]

    @property
    def tally(self) -> Tally:
        tally = Tally()
        for call in self.calls:
            if call.note.kind == self.name:
                tally.add(call.note)
        return tally


@dataclass(frozen=True)
class Traffic:
    kinds: list[Kind]
    """The largest first."""
    level: float | None
    others: int
    """How many calls are of rarer kinds, or of none, as those with images are."""


def survey(store: Store, name: str) -> Traffic:
    """Group a server's calls. A kind keeps its template from its first round of training on."""
    read = [_seen(stored) for stored in store.captures.latest(name)]
    calls = sorted(filter(None, read), key=lambda call: call.time)
    kinds = trained = {
        done.name: Kind(done.name, Pattern.model_validate(done.details["pattern"]))
        for done in store.ledger.rounds()
        if done.name.startswith(name + KIND_INFIX) and "pattern" in done.details
    }
    rest = _assign(calls, list(kinds.values()))
    while rest:
        new = list(_new_kinds(name, rest, list(kinds.values())))
        rest, before = _assign(rest, new), len(rest)
        kinds = {kind.name: kind for kind in new if kind.calls} | kinds
        if len(rest) == before:
            break
    largest = sorted(kinds.values(), key=lambda kind: -len(kind.calls))
    listed = [kind for at, kind in enumerate(largest) if at < MOST_KINDS or kind.name in trained]
    _add_corrections(store, name, sorted(listed, key=lambda kind: kind.name not in trained))
    others = len(read) - sum(len(kind.calls) for kind in listed)
    return Traffic(listed, asked_level(store, name), others)


def file_calls(store: Store, kinds: Sequence[Kind]) -> None:
    """Index each kind's calls under its name, by which the dashboard finds them."""
    for kind in kinds:
        misfiled = [call.id for call in kind.calls if call.filed_under != kind.name]
        store.calls.set_kind(misfiled, kind.name)


def _add_corrections(store: Store, name: str, kinds: Sequence[Kind]) -> None:
    for seen, correction in corrected_calls(store, name):
        fitting = (k for k in kinds if k.pattern.slots(seen.signature, seen.prompt))
        if kind := next(fitting, None):
            kind.corrections.append((seen, correction))


def corrected_calls(store: Store, name: str) -> Iterator[tuple[Seen, Correction]]:
    """A server's calls that have a correction, in the order of those."""
    for correction in store.corrections.current(name, with_kinds=True):
        call = correction.call
        if seen := _seen(StoredCall(call.trajectory_id, call.time, call.logged, call.kind)):
            yield seen, correction


def asked_level(store: Store, name: str) -> float | None:
    """The ``--take-over`` of the server that captured the latest call."""
    latest = sorted(store.captures.latest(name, 20), key=lambda stored: stored.time, reverse=True)
    return next((note.level for note in map(read_note, latest) if note.asked is not None), None)


def read_note(stored: StoredCall) -> Note:
    return Note.model_validate(stored.call.get("ratoon") or {})


def _seen(stored: StoredCall) -> Seen | None:
    call = stored.call
    try:
        note = read_note(stored)
        message = {"content": call.get("response"), "tool_calls": call.get("toolCalls")}
        answer = {"message": message, "finish_reason": call.get("finishReason")}
        [choice] = read_choices([{"choices": [answer]}])
    except (DataError, ValidationError):
        return None
    fields = {"model": call.get("model")} if note.asked is None else note.asked
    asked = read_asked(fields, call.get("messages"), call.get("tools"))
    labels = str(call.get("callId")), stored.kind
    return asked and Seen(stored.trajectory, stored.time, *asked[1:], choice, note, *labels)


def _assign(calls: Sequence[Seen], kinds: Sequence[Kind]) -> list[Seen]:
    """Add each call to the first kind that it fits, and return the others."""
    by_signature, rest = defaultdict(list), list[Seen]()
    for kind in kinds:
        by_signature[kind.pattern.signature].append(kind)
    for call in calls:
        fitting = (kind for kind in by_signature[call.signature] if kind.slots(call))
        next((kind.calls for kind in fitting), rest).append(call)
    return rest


def _new_kinds(name: str, calls: Sequence[Seen], known: Sequence[Kind]) -> Iterator[Kind]:
    prompts: dict[str, dict[str, Choice]] = defaultdict(dict)
    for call in calls:
        prompts[call.signature][call.prompt] = call.choice
    for signature, different in prompts.items():
        stride = max(len(different) // _SAMPLE, sum(map(len, different)) // _SAMPLE_CHARS) + 1
        sample = {prompt: Style.of(different[prompt]) for prompt in [*different][::stride]}
        rivals = (k for k in known if k.calls and k.pattern.signature == signature)
        examples = [(kind.pattern.template, kind.calls[-1].prompt) for kind in rivals]
        for template in find_templates(sample, examples):
            key = fingerprint([signature, template.pieces, template.turns])[:8]
            yield Kind(name + KIND_INFIX + key, Pattern(signature=signature, template=template))
