"""The task ``chat``: the user's own conversations."""

from collections.abc import Sequence
from functools import partial

from ratoon.core.episodes import Outcome, Problem
from ratoon.core.errors import DataError, TaskError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Policy, Split, Task
from ratoon.formats import ChatRow, read_chats
from ratoon.rewards import Reward, score_reply
from ratoon.tasks.dataset import Dataset, Files

TRIAL_REPLY = "This is a trial reply."


class ChatTask(Task):
    """Imitates a file's replies or, given rewards, looks for better ones."""

    def __init__(
        self, files: Files, rewards: Sequence[Reward] = (), min_score: float | None = None
    ) -> None:
        dataset = Dataset(
            files,
            partial(read_chats, min_score=min_score),
            pose_chat if rewards else _pose_answered,
        )
        self._splits = dataset.splits
        self._rewards = rewards
        self.refused = dataset.refused
        self.metric = "mean reward" if rewards else "loss per token"
        self.defaults = {"method": "grpo" if rewards else "sft"}

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        reply = await policy(problem.row["messages"], problem.row["tools"])
        return await self._score(problem, reply.text)

    async def check(self) -> None:
        problem = self._splits["test"][0]
        try:
            await self._score(problem, TRIAL_REPLY)
        except TaskError as error:
            raise TaskError(
                f"{problem.id}: {error}. It was tried on the reply {TRIAL_REPLY!r}; a reward "
                "function must take any text, and can return None for no score."
            ) from error

    async def _score(self, problem: Problem, reply: str) -> Outcome:
        row = problem.row
        return await score_reply(self._rewards, row["messages"], reply, row["fields"])


def pose_chat(row: ChatRow) -> Problem:
    """The problem of answering a chat's last turn. A recorded answer is its ``response`` field."""
    messages, fields = row.chat.messages, row.fields
    if messages[-1]["role"] == "assistant":
        messages, fields = messages[:-1], {"response": messages[-1]["content"], **fields}
    answered = any(message["role"] == "assistant" for message in row.chat.messages)
    return Problem(
        id=row.origin,
        row={"messages": messages, "tools": row.chat.tools, "fields": fields},
        demonstration=row.chat if answered else None,
        family="/".join(fingerprint(m) for m in messages if m["role"] != "assistant"),
    )


def _pose_answered(row: ChatRow) -> Problem:
    problem = pose_chat(row)
    if problem.demonstration is None:
        advice = "there is no answer to imitate. Add one, or train on prompts alone with --reward"
        raise DataError(advice, row.origin)
    return problem
