"""Having a teacher answer the problems that have no answer. No reply is ever asked for twice."""

import asyncio
import copy
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

from pydantic import TypeAdapter

from ratoon.core.episodes import Chat, Message, Outcome, Problem, RecordedCall, Recording, Tool
from ratoon.core.errors import DataError, ModelError, ServiceError, TaskError, describe
from ratoon.core.progress import Progress
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Reply, Split, Task
from ratoon.core.validation import encodable
from ratoon.evaluation.eval_sets import draw_problems
from ratoon.formats.labelled import label_key
from ratoon.rewards.builder import open_cache
from ratoon.rollout.player import as_outcome
from ratoon.rollout.policy import check_call
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.chat import TRIAL_REPLY, ChatTask
from ratoon.tasks.classify import ClassifyTask
from ratoon.tasks.dataset import REFUSALS_SHOWN
from ratoon.tokens import Renderer
from ratoon.training.settings import TrainConfig
from ratoon.training.teacher import KEY_VARIABLE, MakePolicy, ServedTeacher, Teacher

logger = logging.getLogger(__name__)

ANSWER_VERSION = 1
SEEDED_PROBLEMS = 1000
"""How many training problems are answered by default, where they are no more than a seed each."""
MOST_TRIAL_REPLIES = 50
"""Ends an episode of a dry run whose task keeps asking for a better reply."""
MOST_UNUSABLE = 16
"""If so many of the first problems all get no usable answer, no more are asked."""

_MARKS = " *_`\"'“”‘’.!。"  # noqa: RUF001
"""What a teacher may write around a label."""

_REPLY = TypeAdapter(Reply)

OnMiss = Literal["ask", "count", "leave out"]
"""What is done about a reply that is not kept: by a new run, a dry run and a resumed run."""


@dataclass
class Taught:
    """A task's problems, with the teacher's answers."""

    problems: dict[Split, Sequence[Problem]]
    calls: int = 0
    """How many the teacher got, or in a dry run would get."""
    may_call_more: bool = False
    """Whether a dry run made up a reply where a tool call would have prolonged the episode."""
    in_test: set[str] = field(default_factory=set)
    """The ids of the test problems whose answers are the teacher's."""
    refused: list[str] = field(default_factory=list)
    """A message for each problem that it gave no usable answer to."""
    warnings: list[str] = field(default_factory=list)


def teach(
    teacher: Teacher,
    student: Renderer,
    task: Task,
    problems: Mapping[Split, Sequence[Problem]],
    config: TrainConfig,
    context: BuildContext,
    on_miss: OnMiss,
) -> Taught:
    """Fill in the answers that the run's stages and tests need.

    Raises:
        ServiceError: The teacher cannot go on. Its answers so far are kept.
        DataError: None of its first answers, or of those for training or the test, can be used.
    """
    taught = Taught(dict(problems))
    wanted: dict[tuple[Split, int], Problem] = {}
    if _needs_answers(task, config, "test"):
        for split in ("validation", "test"):
            taught.problems[split] = draw_problems(problems, split, config)[0]
    for split, listed in taught.problems.items():
        if _needs_answers(task, config, split):
            unanswered = [place for place, p in enumerate(listed) if _is_unanswered(task, p)]
            some = _limited(unanswered, listed, config) if split == "train" else unanswered
            wanted |= {(split, place): listed[place] for place in some}
    if not wanted:
        if "teacher" not in config.signals:
            logger.warning("No effect, as no answer that the run needs is missing: --teacher.")
        return taught
    if config.builder.shares_world:
        raise TaskError("A server makes this task's worlds, so a teacher cannot play them ahead.")

    lesson = _Lesson(teacher, student, task, config, on_miss, context.progress)
    answered = dict(zip(wanted, context.loop.run(lesson.play([*wanted.values()])), strict=True))
    for split, listed in taught.problems.items():
        found = {place: answer for (own, place), answer in answered.items() if own == split}
        faults = {at: f"{listed[at].id}: {a}" for at, a in found.items() if isinstance(a, str)}
        good = {at: answer for at, answer in found.items() if isinstance(answer, Problem)}
        taught.refused += faults.values()
        # An unanswered problem cannot be scored, but a later stage may still play it.
        kept = (at for at in range(len(listed)) if split == "train" or at not in faults)
        taught.problems[split] = [good.get(at, listed[at]) for at in kept]
        if split == "test":
            taught.in_test = {problem.id for problem in good.values()}
        if faults and split != "validation" and _have_no_answer(task, taught.problems[split]):
            raise DataError(f"No answer of the teacher's can be used:{_listing(taught.refused)}")
    taught.calls, taught.may_call_more = len(lesson.asked), lesson.may_call_more
    if taught.refused:
        left_out = f"{len(taught.refused)} of the {len(wanted)} problems given to the teacher"
        taught.warnings.append(f"{left_out} are left out:{_listing(taught.refused)}")
    is_made_up = on_miss == "count" and taught.calls
    if isinstance(task, ClassifyTask) and _needs_answers(task, config, "train") and not is_made_up:
        shown = {problem.label for problem in taught.problems["train"]}
        if absent := ", ".join(repr(label) for label in task.labels if label not in shown):
            taught.warnings.append(
                f"No training text got these labels, so they are not learned: {absent}."
            )
    for warning in taught.warnings:
        logger.warning("%s", warning)
    if lesson.drops_reasoning:
        logger.info(
            "The teacher's reasoning is not imitated, since the model's chat template has no "
            "reasoning or has it off."
        )
    if on_miss != "count":
        mean = f" Its mean reward is {fmean(lesson.rewards):.3g}." if lesson.rewards else ""
        logger.info("The teacher's answers took %d new calls.%s", taught.calls, mean)
    return taught


def _needs_answers(task: Task, config: TrainConfig, split: Split) -> bool:
    """A classifier's labels are also its score and its reward."""
    is_classifier = isinstance(task, ClassifyTask)
    if split == "train":
        return "demonstrations" in config.signals or (is_classifier and "rewards" in config.signals)
    return is_classifier or task.metric == "loss per token"


def _is_unanswered(task: Task, problem: Problem) -> bool:
    if isinstance(task, ChatTask) and problem.demonstration:
        return bool(problem.demonstration.messages[-1]["role"] != "assistant")
    return not (problem.demonstration or problem.recordings)


def _have_no_answer(task: Task, problems: Sequence[Problem]) -> bool:
    return all(_is_unanswered(task, problem) for problem in problems)


def _limited(places: list[int], problems: Sequence[Problem], config: TrainConfig) -> list[int]:
    """A sample that a higher limit only adds to."""
    are_seeds = not any(problems[place].row for place in places)
    most = config.teacher_limit or (SEEDED_PROBLEMS if are_seeds else len(places))
    if most < len(places):
        notice = "The teacher answers %d of %d training problems. --teacher-limit changes that."
        logger.info(notice, most, len(places))
    return sorted(places, key=lambda at: derive_seed(problems[at].family or problems[at].id))[:most]


def _listing(faults: Sequence[str]) -> str:
    more = len(faults) - REFUSALS_SHOWN
    lines = [*faults[:REFUSALS_SHOWN], *[f"and {more} more"] * (more > 0)]
    return "".join(f"\n  {line}" for line in lines)


class _Lesson:
    """Plays problems with the teacher as the policy, and keeps each reply as it arrives.

    An episode's seed is fixed, so it asks the same again in a later run, and is replayed for free.

    Attributes:
        asked: The keys of the replies that had not been kept.
        rewards: What the task gave the teacher's episodes.
        may_call_more: As in `Taught`.
        drops_reasoning: Whether an answer had reasoning that the student is not to write.
    """

    def __init__(
        self,
        teacher: Teacher,
        student: Renderer,
        task: Task,
        config: TrainConfig,
        on_miss: OnMiss,
        progress: Progress,
    ) -> None:
        self.may_call_more = self.drops_reasoning = False
        self.asked: set[str] = set()
        self.rewards: list[float] = []
        self._teacher, self._student, self._task, self._config = teacher, student, task, config
        self._on_miss, self._progress = on_miss, progress
        self._cache = open_cache(config)
        self._identity: object = None
        self._asking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failure: Exception | None = None

    async def play(self, problems: Sequence[Problem]) -> list[Problem | str]:
        """Each problem with the teacher's answer, or else why it has none.

        After a failure that would fail every call, those under way still finish and are kept.
        """
        config, may_ask = self._config, self._on_miss == "ask"
        weights = await self._teacher.identify(self._cache, may_ask=may_ask)
        self._identity = ANSWER_VERSION, weights, config.teacher_temperature, config.stop
        found: dict[int, Problem | str] = {}

        async def play_one(index: int, make_policy: MakePolicy) -> None:
            if not self._failure:
                found[index] = await self._answered(problems[index], make_policy)
                self._progress("Asking the teacher", len(found), len(problems))
                first = [found.get(at) for at in range(MOST_UNUSABLE)]
                if len(problems) > MOST_UNUSABLE and all(isinstance(a, str) for a in first):
                    faults = [f"{problems[at].id}: {fault}" for at, fault in enumerate(first)]
                    self._failure = self._failure or DataError(
                        f"None of the teacher's first {MOST_UNUSABLE} answers can be used, so it "
                        f"is asked no more:{_listing(faults)}"
                    )

        self._progress("Asking the teacher", 0, len(problems))
        await self._teacher.run([partial(play_one, index) for index in range(len(problems))])
        if isinstance(self._failure, ServiceError):
            is_served = isinstance(self._teacher, ServedTeacher)
            raise ServiceError(
                f"The teacher cannot go on: {self._failure}\nIts answers so far are kept, and the "
                "same command asks only for the rest."
                + f" Its key is {KEY_VARIABLE}, or at OpenAI OPENAI_API_KEY."
                * is_served
            ) from self._failure
        if self._failure:
            raise self._failure
        return [found[index] for index in range(len(problems))]

    async def _answered(self, problem: Problem, make_policy: MakePolicy) -> Problem | str:
        task, policy = self._task, _Transcribing(partial(self._reply, make_policy), self._student)
        try:
            if isinstance(task, ClassifyTask):  # which names its labels even if unconstrained
                label = (await policy(problem.row["messages"], labels=task.labels)).text
                return replace(problem, label=label, demonstration=policy.calls[0].chat)
            seeded = replace(problem, seed=derive_seed("teacher", problem.id))
            outcome = as_outcome(await task.play(seeded, policy), len(policy.calls))
            self.rewards += [] if outcome.reward is None else [outcome.reward]
        except ServiceError as error:
            self._failure = self._failure or error
        except Exception as error:
            if not policy.trial_replies:  # which a task may well choke on
                return policy.fault or describe(error)
        if policy.fault or not policy.calls:  # even if the task caught the error
            return policy.fault or "the task never asked the model"
        self.drops_reasoning |= policy.drops_reasoning
        if chat := problem.demonstration:  # whose last turn awaits this reply
            messages = (*chat.messages, policy.calls[-1].chat.messages[-1])
            return replace(problem, demonstration=replace(chat, messages=messages))
        return replace(problem, recordings=(Recording(tuple(policy.calls), Outcome(None)),))

    async def _reply(self, make_policy: MakePolicy, call: dict[str, Any]) -> Reply | None:
        """The teacher's reply, or ``None`` where a dry run would have to ask for it."""
        forced = getattr(call["schema"], "tool_choice", None)
        key = _key([self._identity, call, forced])
        # A whole reply holds for any --max-tokens, but one that was cut off only for its own.
        keys = {True: _key([key, self._config.max_tokens]), False: key}
        async with self._asking[key]:  # so that equal prompts are paid for once
            if self._failure:
                raise self._failure
            try:
                for name in keys.values():
                    if (kept := self._cache.get(name)) is not None:
                        return _REPLY.validate_python(json.loads(kept))
                if self._on_miss == "leave out":
                    raise ModelError(
                        "the store has no answer from the teacher. Resume in the directory, and "
                        "with the --database-url, that the run began with"
                    )
                self.asked.add(key)
                if self._on_miss == "count":
                    is_one_turn = isinstance(self._task, ChatTask)
                    self.may_call_more |= bool(call["tools"]) and not is_one_turn
                    return None
                reply = await make_policy(derive_seed(key))(**call)
                self._cache.put(keys[reply.cut_off], json.dumps(asdict(reply)))
            except (ModelError, DataError):  # which are this call's alone
                raise
            except Exception as error:  # such as a full disk, with which paying on would be waste
                self._failure = self._failure or error
                raise
        return reply


class _Transcribing:
    """The `Policy` of one of the teacher's episodes. A reply that is unfit to imitate ends it.

    Attributes:
        calls: The conversations so far, each of which ends in a reply that the student can write.
        drops_reasoning: Whether they lack the teacher's reasoning. The task still gets it.
        fault: Why the episode cannot be imitated, if it cannot.
        trial_replies: How many replies a dry run made up.
    """

    def __init__(
        self, reply: Callable[[dict[str, Any]], Awaitable[Reply | None]], student: Renderer
    ) -> None:
        self.calls: list[RecordedCall] = []
        self.fault: str | None = None
        self.trial_replies = 0
        self.drops_reasoning = False
        self._reply, self._student = reply, student

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        schema: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        check_call(messages, schema, labels, stop, max_tokens)
        if self.fault or self.trial_replies >= MOST_TRIAL_REPLIES:
            raise ModelError(self.fault or "a dry run has no better reply")
        messages = copy.deepcopy(list(messages))
        options = {"schema": schema, "labels": labels, "stop": stop, "max_tokens": max_tokens}
        try:
            found = await self._reply({"messages": messages, "tools": tools, **options})
            self.trial_replies += found is None
            reply = _fit_to_imitate(found or Reply(labels[0] if labels else TRIAL_REPLY), labels)
            chat = self._for_student(Chat((*messages, reply.message), tuple(tools)))
        except (ModelError, DataError) as error:
            self.fault = str(error)
            raise
        self.calls.append(RecordedCall(chat))
        return reply

    def _for_student(self, chat: Chat) -> Chat:
        if not self._student.reasons:
            self.drops_reasoning |= "reasoning_content" in chat.messages[-1]
            bare = ({k: v for k, v in m.items() if k != "reasoning_content"} for m in chat.messages)
            chat = replace(chat, messages=tuple(bare))
        try:
            self._student.turn(chat)
        except DataError as error:
            raise DataError(f"the model cannot learn the answer: {error.problem}") from None
        return chat


def _fit_to_imitate(reply: Reply, labels: Sequence[str]) -> Reply:
    """The reply, or the label that it names."""
    if reply.cut_off:
        raise ModelError("the teacher's answer was cut off. Raise --max-tokens")
    if reply.malformed_calls:
        raise ModelError("the teacher's tool call is malformed")
    if not (reply.text.strip() or reply.tool_calls):
        raise ModelError("the teacher's answer is empty")
    if not labels:
        return replace(reply, text=encodable(reply.text))
    for marks in ("", _MARKS):  # which may tell two labels apart
        said = label_key(reply.text).strip(marks)
        named = [label for label in labels if label_key(label).strip(marks) == said]
        if len(named) == 1:
            return Reply(named[0])
    raise ModelError(f"the teacher's answer {reply.text[:60]!r} is none of the labels")


def _key(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()
