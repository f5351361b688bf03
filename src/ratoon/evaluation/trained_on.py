"""Detecting test problems that a model was trained on.

Training saves "marks" beside the weights: hashes of its problems and of their questions. A question
is a conversation's user turns, ignoring the replies, letter case and spacing.
"""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

from ratoon.core.episodes import Message, Problem, is_imitated
from ratoon.core.errors import DataError, ModelError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Task
from ratoon.formats.chats import prompt_key, to_prompt
from ratoon.formats.rows import Parts, Record
from ratoon.tasks.dataset import HELD_OUT, fields_of
from ratoon.tasks.logs.task import LogsTask

logger = logging.getLogger(__name__)

_GREETING, _FOLLOW_UP = 20, 60
"""A first or later turn with fewer characters than this may be a stock phrase, like "go on"."""

_BOILERPLATE_CONTEXTS, _BOILERPLATE_SHARE = 3, 0.25

Turns = tuple[str, ...]

FILE = "trained_on.json"
FORMAT_VERSION = 1

Weights = Path | str | None
"""An adapter's or a model's folder. A hub name or ``None`` has no marks."""


def trained_questions(conversations: Iterable[Sequence[Message]]) -> set[str]:
    """The hashes of every question that these training conversations answer, at any turn."""
    met = {(_user_turns(chat), _context(chat), _input_turns(chat)) for chat in conversations}
    stock = _boilerplate({(asked, setting) for asked, setting, _ in met})
    names = _of_questions({asked for asked, _, _ in met} - stock)
    names -= {_hash(turns) for turns in stock}
    return names | {
        name for asked, _, told in met if asked in stock for name in _prefix_hashes(told)
    }


def scored_questions(conversation: Sequence[Message], answered: Iterable[Message] = ()) -> set[str]:
    """The hashes of a test's questions: the whole conversation, its last turn and ``answered``."""
    asked = _user_turns(conversation)
    turns = (*asked[-1:], *_user_turns(answered))
    return {_hash(asked), _hash(_input_turns(conversation)), *map(_standalone_hash, turns)}


def _boilerplate(met: set[tuple[Turns, Turns]]) -> set[Turns]:
    """Boilerplate user turns, such as "Your move", that recur in many different contexts.

    The real question is then in the system prompt or a tool result, so the whole prompt is hashed.
    """
    settings = Counter(asked for asked, _ in met)
    least = max(_BOILERPLATE_CONTEXTS, _BOILERPLATE_SHARE * len(met))
    return {asked for asked, count in settings.items() if count >= least or not asked}


def _of_questions(questions: set[Turns]) -> set[str]:
    """Hash each question's prefixes, and its single turns unless they are stock phrases."""
    stages = {asked: _prefix_hashes(asked) for asked in questions}
    continued = {name for names in stages.values() for name in names[:-1]}
    finished = [asked for asked, names in stages.items() if names[-1] not in continued]
    uses = Counter(turn for asked in finished for turn in set(asked))
    names = {name for names in stages.values() for name in names}
    for asked in finished:
        for index, turn in enumerate(asked):
            if uses[turn] == 1 or len(turn) >= _GREETING:
                names.add(_hash((turn,)))
            if uses[turn] == 1 and len(turn) >= (_FOLLOW_UP if index else _GREETING):
                names.add(_standalone_hash(turn))
    return names


def _prefix_hashes(turns: Turns) -> list[str]:
    """A hash of each prefix of the conversation."""
    return list(accumulate(turns, lambda name, turn: fingerprint([name, turn]), initial=""))[1:]


def _hash(turns: Turns) -> str:
    return _prefix_hashes(turns)[-1] if turns else ""


def _standalone_hash(turn: str) -> str:
    """The hash of a turn that is a question by itself, whatever comes before it."""
    return fingerprint(["anywhere", turn])


def _user_turns(messages: Iterable[Message]) -> Turns:
    return tuple(_plain(message) for message in messages if message["role"] == "user")


def _input_turns(messages: Iterable[Message]) -> Turns:
    return tuple(_plain(message) for message in messages if message["role"] != "assistant")


def _context(messages: Iterable[Message]) -> Turns:
    """The system prompt and the first result of a tool, so that a long episode counts once."""
    return _input_turns(message for message in messages if message["role"] != "user")[:2]


def _plain(message: Message) -> str:
    return _words(str(message.get("content") or ""))


@lru_cache(256)  # as system prompts and earlier turns recur
def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+|\S", unicodedata.normalize("NFC", text.casefold())))


@dataclass(frozen=True)
class LaterTraffic(Problem):
    """A test problem from the newest logs, which stand in for future traffic.

    Real traffic repeats prompts, so one seen in earlier logs is no leak, except in a saved suite.
    """


def mark(problem: Problem) -> str:
    """A hash of the problem's family, or else of its id and row."""
    return fingerprint(problem.family or [problem.id, problem.row])


def held_out_fields(source: str, problem: Problem) -> dict[str, dict[str, str]]:
    """The fields that tag a dumped row as held out, so that training on it can be detected."""
    return {HELD_OUT: {"source": source, "mark": mark(problem)}}


def marks_of(task: Task, trained: Sequence[Problem]) -> set[str]:
    """The marks of training problems, their questions, and the tests they were dumped from.

    A problem that is only a seed gets no mark, since tests use other seeds.
    """
    marks = {mark(problem) for problem in trained if problem.family or problem.row}
    marks |= {name for _, name in _dumped(trained)}
    asked = trained_questions(chat for problem in trained for chat in _trained_chats(problem))
    if not isinstance(task, LogsTask):
        return marks | asked
    scenarios = {name for problem in trained if (name := fields_of(problem)["scenario_id"])}
    marks |= {mark(Problem(name, {"scenario": name})) for name in scenarios}  # as trading has them
    return marks | _logged(asked)


def as_held_out(task: Task, problems: Sequence[Problem], *, is_fixed: bool) -> Sequence[Problem]:
    """Make logs' test problems `LaterTraffic`, unless ``is_fixed``: given as separate data."""
    if is_fixed or not isinstance(task, LogsTask):
        return problems
    return [LaterTraffic(**vars(problem)) for problem in problems]


def unseen(problems: Sequence[Problem], marks: Set[str]) -> tuple[list[Problem], list[str]]:
    """The problems that the marks do not name, and a warning if that is not all of them.

    Raises:
        DataError: None is left.
    """
    kept = [problem for problem in problems if not _is_among(problem, marks)]
    if len(kept) == len(problems):
        return kept, []
    first = next(problem.id for problem in problems if _is_among(problem, marks))
    if not kept:
        raise DataError(
            f"All {len(problems)} test problems are among those trained on, now or earlier, so no "
            f"score on them could show a gain. The first is {first}. Test on other prompts."
        )
    return kept, [
        f"{len(problems) - len(kept)} of the {len(problems)} test problems are left out, because "
        f"they are among those trained on, now or earlier. The first is {first}."
    ]


def leaks(trained: Sequence[Problem]) -> list[str]:
    """A warning for each suite or held-out split that training rows were dumped from."""
    return [
        f"{rows} of the training rows are rollouts of {source}, so those problems cannot test "
        "these weights. To keep them unseen, train on a dump of --split train."
        for source, rows in Counter(source for source, _ in _dumped(trained)).items()
    ]


def write_trained_on(folder: Path, marks: Iterable[str]) -> None:
    """Leave the marks beside the weights."""
    (folder / FILE).write_text(json.dumps({"version": FORMAT_VERSION, "marks": sorted(marks)}))


def read_trained_on(*weights: Weights) -> set[str]:
    """The marks that `train` left beside any of these."""
    files = (Path(folder).expanduser() / FILE for folder in weights if folder)
    return {name for file in files if file.is_file() for name in _read(file)}


def count_trained_on(problems: Sequence[Problem], marks: Set[str]) -> int:
    """How many of the problems the weights with these marks met in training."""
    return sum(_is_among(problem, marks) for problem in problems)


def warn_if_trained_on(name: str, problems: Sequence[Problem], *weights: Weights) -> int:
    """`count_trained_on`, with a warning about the policy of that name unless it is 0."""
    if seen := count_trained_on(problems, read_trained_on(*weights)):
        logger.warning(
            "%s was trained on %d of these %d problems, or on rollouts of them, so the score "
            "flatters it. Score problems that were held out, as --split test does.",
            name,
            seen,
            len(problems),
        )
    return seen


def _is_among(problem: Problem, marks: Set[str]) -> bool:
    if not marks:
        return False
    asked = scored_questions(_prompt(problem), _answered(problem))
    asked.update(*map(scored_questions, _recorded(problem)))
    if not isinstance(problem, LaterTraffic):
        asked |= _logged(asked)
    namesake = fingerprint(fingerprint(problem.row))  # a family that is named after this very row
    return not marks.isdisjoint({mark(problem), namesake, *asked})


def _logged(names: Iterable[str]) -> set[str]:
    """Hash questions from logs separately, so that `LaterTraffic` can ignore them."""
    return {fingerprint(["logged", name]) for name in names}


def _trained_chats(problem: Problem) -> Iterator[Sequence[Message]]:
    """The conversations known to be trained on. A custom task's prompts cannot be known."""
    yield from _recorded(problem)
    if "messages" in problem.row and problem.demonstration:
        yield problem.demonstration.messages
    elif {"messages", "fields"} <= problem.row.keys() and not problem.recordings:
        yield _prompt(problem)


def _recorded(problem: Problem) -> Iterator[Sequence[Message]]:
    return (call.chat.messages for recording in problem.recordings for call in recording.calls)


def _prompt(problem: Problem) -> Sequence[Message]:
    """A row's prompt. A custom task's row may have none, and is then matched by `mark` alone."""
    if isinstance(messages := problem.row.get("messages"), tuple) and all(map(_is_turn, messages)):
        return messages
    fields = {str(k): v for k, v in problem.row.items() if isinstance(v, str | list)}
    parts = Parts(Record(fields, problem.id))
    with suppress(DataError):
        if source := prompt_key(parts):
            return to_prompt(parts, source)
    return ()


def _is_turn(message: object) -> bool:
    return isinstance(message, dict) and "role" in message


def _answered(problem: Problem) -> list[Message]:
    """The turns whose answers a loss on the demonstration reads."""
    messages = problem.demonstration.messages if problem.demonstration else ()
    if not messages or messages[-1]["role"] != "assistant":
        return []
    return [turn for turn, reply in pairwise(messages) if is_imitated(reply)]


def _dumped(problems: Iterable[Problem]) -> Iterator[tuple[str, str]]:
    for problem in problems:
        match fields_of(problem).get(HELD_OUT):
            case {"source": str(source), "mark": str(name)}:
                yield source, name


def _read(file: Path) -> list[str]:
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        record = None
    match record:
        case {"version": version, "marks": list(marks)} if version == FORMAT_VERSION:
            return list(map(str, marks))
    raise ModelError(
        f"{file} is damaged, or from a newer Ratoon. It lists what the weights were trained on; "
        "without the file they count as trained on nothing."
    )
