"""The task ``chat`` on a file of preference pairs."""

from collections.abc import Sequence
from types import MappingProxyType

from ratoon.core.chats import Chat, Message
from ratoon.core.episodes import Outcome, Problem, RecordedCall, Recording
from ratoon.core.task import Policy, Split, Task
from ratoon.formats import PreferenceRow, read_preferences
from ratoon.tasks.chat import family_of
from ratoon.tasks.dataset import HELD_OUT, Dataset, Files, named_in


class PreferenceTask(Task):
    """Prefers each row's chosen answer to its rejected one. A supervised stage imitates it."""

    metric = "preference"
    defaults = MappingProxyType({"method": "dpo"})

    def __init__(self, files: Files) -> None:
        dataset = Dataset(files, read_preferences, _pose)
        self._splits = dataset.splits
        self.refused = dataset.refused

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> None:
        await policy(problem.row["messages"], problem.row["tools"])


def _pose(row: PreferenceRow) -> Problem:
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
