"""The social world: who hears what, and what others think of an agent.

Messages, posts and reports arrive at the next tick. The contacts do not read what is written to
them: they answer the gesture, and think less of one who repeats it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ratoon.core.observations import Notice
from ratoon.market.frames import Report

_MESSAGES_SHOWN = 3
_POSTS_SHOWN = 2
_AGENTS_SHOWN = 3


class Standing(NamedTuple):
    """What an agent has earned among others, or what one action adds to that."""

    reputation: int = 0
    followers: int = 0
    reactions: int = 0
    spread: int = 0
    """How many others its words have reached."""


class Letter(NamedTuple):
    """Something on its way to one agent."""

    notice: Notice
    report: Report | None = None
    sent: int = 0
    """The tick of its report, which is evidence only once however often it is heard."""
    personal: bool = False
    """Whether somebody wrote it to this agent alone, and so might be answered."""


@dataclass(frozen=True)
class Member:
    """One agent's place in society."""

    standing: Standing = field(default_factory=Standing)
    groups: tuple[str, ...] = ()
    gestures: frozenset[tuple[str, str | None]] = frozenset()
    """Its social actions of this tick, each with its target."""
    last_gestures: frozenset[tuple[str, str | None]] = frozenset()
    coming: tuple[Letter, ...] = ()
    inbox: tuple[Letter, ...] = ()
    feed: tuple[Notice, ...] = ()
    heard: Mapping[tuple[int, str, str], float] = field(default_factory=dict)
    """The evidence in each private report, by its tick, source and market."""

    def evidence(self, market: str) -> float:
        """What it knows of a market that the public does not, in log-odds."""
        return sum(worth for (_, _, about), worth in self.heard.items() if about == market)


@dataclass
class Society:
    """The agents of a world, and its simulated contacts and groups."""

    members: dict[str, Member]
    contacts: Sequence[str]
    groups: Sequence[str]
    posts: tuple[Notice, ...] = ()
    """What agents have posted during this tick."""

    def copy(self) -> "Society":
        """One that shares nothing that can change."""
        return replace(self, members=dict(self.members))

    def contacts_of(self, agent: str) -> tuple[str, ...]:
        """The simulated contacts, and the next few agents. Any other can be written to as well."""
        if not self.contacts:
            return ()
        names = [*self.members]
        place = names.index(agent)
        return (*self.contacts, *(names[place + 1 :] + names[:place])[:_AGENTS_SHOWN])

    def send(self, recipient: str, letter: Letter) -> None:
        """Post a letter. A simulated contact has nowhere to keep it."""
        if member := self.members.get(recipient):
            self.members[recipient] = replace(member, coming=(*member.coming, letter))

    def join(self, agent: str, group: str) -> None:
        """From the next tick on, the agent hears the group's reports and messages."""
        member = self.members[agent]
        self.members[agent] = replace(member, groups=(*member.groups, group))

    def credit(self, agent: str, earned: Standing) -> None:
        """Add to an agent's standing."""
        member = self.members[agent]
        standing = Standing(*map(sum, zip(member.standing, earned, strict=True)))
        self.members[agent] = replace(member, standing=standing)

    def is_repeat(self, agent: str, gesture: tuple[str, str | None]) -> bool:
        """Note a gesture, and say whether the agent also made it in this tick or the last."""
        member = self.members[agent]
        self.members[agent] = replace(member, gestures=member.gestures | {gesture})
        return gesture in member.gestures or gesture in member.last_gestures

    def deliver(self) -> None:
        """Begin a tick. What does not fit in an observation waits, and is not yet evidence."""
        for agent, member in self.members.items():
            inbox, waiting = member.coming[:_MESSAGES_SHOWN], member.coming[_MESSAGES_SHOWN:]
            heard = {
                (letter.sent, report.notice.source, report.market): report.evidence
                for letter in inbox
                if (report := letter.report)
            }
            feed = [post for post in self.posts[-2 * _POSTS_SHOWN :] if post.source != agent]
            self.members[agent] = Member(
                standing=member.standing,
                groups=member.groups,
                last_gestures=member.gestures,
                coming=waiting,
                inbox=inbox,
                feed=tuple(feed[-_POSTS_SHOWN:]),
                heard={**member.heard, **heard},
            )
        self.posts = ()
