"""The task ``chat``: the user's own conversations, prompts or preference pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from ratoon.core.episodes import (
    Chat,
    Episode,
    Message,
    Outcome,
    Problem,
    RecordedCall,
    Recording,
    Turn,
    is_imitated,
    unmarked,
)
from ratoon.core.errors import ConfigError, DataError, TaskError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Policy, Reply, Score, Split, Task
from ratoon.formats import read_chats, read_preferences
from ratoon.formats.rows import NAMES, ChatRow, PreferenceRow
from ratoon.rewards.functions import Reward, Rewards, score_reply
from ratoon.tasks.builder import (
    BuildContext,
    RatingConfig,
    RewardConfig,
    RowsBuilder,
    SavedProblems,
    TakesRubric,
)
from ratoon.tasks.dataset import HELD_OUT, Dataset, Files, named_in

TRIAL_PROMPT = ({"role": "user", "content": "This is a trial prompt."},)
TRIAL_REPLY = "This is a trial reply."


class ChatTask(Task):
    """Imitates a file's replies or, given rewards or a judge, looks for better ones."""

    def __init__(
        self,
        files: Files,
        rewards: Sequence[Reward] = (),
        min_score: float | None = None,
        *,
        has_teacher: bool = False,
        has_judge: bool = False,
    ) -> None:
        self._rewards, is_scored = Rewards(rewards), bool(rewards) or has_judge
        to_imitate = partial(_pose_answered, has_teacher=has_teacher)
        pose = _pose_for_trl if self._rewards.of_trl else pose_chat if is_scored else to_imitate
        dataset = Dataset(files, partial(read_chats, min_score=min_score), pose)
        self._splits = dataset.splits
        if self._rewards.of_trl:
            self._splits = _with_columns(dataset.splits)
        self.refused = dataset.refused
        self.metric = "mean reward" if is_scored else "loss per token"
        self.defaults = {"method": "grpo" if is_scored else "sft"}

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        row = problem.row
        reply = await policy(row["messages"], row["tools"])
        return await score_reply(self._rewards.own, row["messages"], reply, row["fields"])

    async def score_group(self, problem: Problem, episodes: Sequence[Episode]) -> Sequence[Score]:
        return await self._rewards.score_group(problem.row, episodes, len(self._splits["train"]))

    async def check(self) -> None:
        for problem in self._splits["test"][:1]:
            await try_rewards(self._rewards.all, problem)


async def try_rewards(rewards: Sequence[Reward], problem: Problem) -> None:
    """Raise if the rewards cannot score some reply to a problem's ``messages`` and ``fields``."""
    row, both, is_text = problem.row, Rewards(rewards), problem.row.get("is_text")
    reply = {"role": "assistant", "content": TRIAL_REPLY}
    trial = Episode((Turn((), tuple(range(6))),), (*row["messages"], reply))
    try:
        await score_reply(both.own, row["messages"], Reply(TRIAL_REPLY), row["fields"])
        await both.score_group(row, [trial, trial], 1)
    except TaskError as error:
        form = " As in TRL, a prompt of plain text has strings as its completions."
        raise TaskError(
            f"{problem.id}: {error}. It was tried on the reply {TRIAL_REPLY!r}; a reward function "
            f"must take any text, and can return None for no score.{form if is_text else ''}"
        ) from error


def family_of(prompt: Sequence[Message]) -> str:
    """A hash of each non-assistant message, joined by /, so a continuation extends the name."""
    return "/".join(fingerprint(message) for message in prompt if message["role"] != "assistant")


def pose_chat(row: ChatRow) -> Problem:
    """The problem of answering a chat's last turn. A recorded answer is its ``response`` field."""
    messages, fields = unmarked(row.chat.messages), row.fields
    if messages[-1]["role"] == "assistant":
        messages, fields = messages[:-1], {"response": messages[-1]["content"], **fields}
    return Problem(
        id=row.origin,
        row={"messages": messages, "tools": row.chat.tools, "fields": fields},
        demonstration=row.chat if any(map(is_imitated, row.chat.messages)) else None,
        family=family_of(messages),
    )


def _pose_for_trl(row: ChatRow) -> Problem:
    """Adds ``is_text``. Only TRL's rewards get it, as a resumed run's rows must not change."""
    problem = pose_chat(row)
    return replace(problem, row={**problem.row, "is_text": row.is_text})


def _with_columns(splits: Mapping[Split, list[Problem]]) -> dict[Split, list[Problem]]:
    """TRL reads a table, in which a row has ``None`` for a column that only others fill."""
    columns = sorted({name for part in splits.values() for p in part for name in p.row["fields"]})
    return {
        split: [replace(problem, row={**problem.row, "columns": columns}) for problem in problems]
        for split, problems in splits.items()
    }


def _pose_answered(row: ChatRow, *, has_teacher: bool) -> Problem:
    problem = pose_chat(row)
    if problem.demonstration:
        return problem
    if not row.fields.keys().isdisjoint(NAMES["chosen"]):
        advice = "this is a preference pair. Train on it with --method dpo"
    elif row.answer:
        return replace(
            problem, demonstration=Chat((*row.chat.messages, row.answer), row.chat.tools)
        )
    elif row.chat.messages[-1]["role"] == "assistant":
        advice = "every answer is marked, in whole or in part, as not to be trained on"
    elif has_teacher:
        return problem
    else:
        advice = (
            "there is no answer to imitate. Add one, name its column with --columns response=NAME, "
            "or train on prompts alone with --reward, --rubric or --teacher"
        )
    raise DataError(advice, row.origin)


class PreferenceTask(Task):
    """Prefers each row's chosen answer to its rejected one. A supervised stage imitates it."""

    metric = "preference"
    defaults = MappingProxyType({"method": "dpo"})

    def __init__(self, files: Files) -> None:
        dataset = Dataset(files, read_preferences, _pose_preference)
        self._splits = dataset.splits
        self.refused = dataset.refused

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> None:
        await policy(problem.row["messages"], problem.row["tools"])


def _pose_preference(row: PreferenceRow) -> Problem:
    def recording(answer: Message, chosen: bool) -> Recording:
        call = RecordedCall(Chat((*row.prompt, answer), row.tools))
        return Recording((call,), Outcome(float(chosen)), imitate=chosen)

    # No other field goes into the row, whose fingerprint a resumed run is held to.
    dumped = {HELD_OUT: row.fields[HELD_OUT]} if HELD_OUT in row.fields else {}
    return Problem(
        id=row.origin,
        row={"messages": row.prompt, "tools": row.tools, **dumped},
        recordings=(recording(row.chosen, True), recording(row.rejected, False)),
        family=family_of(row.prompt),
        level=named_in(row.fields, "difficulty"),
        archetype=named_in(row.fields, "archetype"),
    )


class ChatBuilder(RowsBuilder, RatingConfig, RewardConfig, TakesRubric):
    """Chats are imitated, prompts are answered for rewards, and pairs are for DPO."""

    on_rows = True

    def build(self, context: BuildContext) -> Task:
        rewards = context.code.rewards(self.reward)
        if (files := self.files(context)) is None:
            raise ConfigError("--task chat needs --data: a JSONL or CSV file of chats.")
        if "pairs" in self.signals:
            self.refuse("DPO learns from the file's preferences", "reward", "min_score", "rubric")
            return PreferenceTask(files)
        if rewards and self.judge_model:
            raise ConfigError("Answers are scored by --reward or by --judge-model, not both.")
        has_teacher, has_judge = context.has_teacher, bool(self.judge_model or self.rubric)
        return ChatTask(
            files, rewards, self.min_score, has_teacher=has_teacher, has_judge=has_judge
        )

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        if saved.metric == "preference":
            return PreferenceTask(Files(None))
        return ChatTask(Files(None), context.code.rewards(self.reward))
