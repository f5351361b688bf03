"""The social world, and the actions that are not orders: talking, tipping and forecasting.

Messages, posts and reports arrive at the next tick. Simulated contacts ignore a message's text and
react only to the action and its target (a "gesture"). Repeating a gesture costs reputation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ratoon.core.actions import Decision
from ratoon.core.observations import Notice
from ratoon.market.exchange import Details, Ledger, RefusalError, money, one_of, short_text
from ratoon.market.fate import ANALYST
from ratoon.market.pricing import Course, Report

_MESSAGES_SHOWN = 3
_POSTS_SHOWN = 2
_AGENTS_SHOWN = 3
_ANSWERED = ("request_info", "share_info", "tip")
_LEAST_TIP = 1.0


class Standing(NamedTuple):
    """An agent's social totals, or what one action adds to them."""

    reputation: int = 0
    followers: int = 0
    reactions: int = 0
    spread: int = 0
    """How many others its words have reached."""


class Letter(NamedTuple):
    """A message or report addressed to one agent."""

    notice: Notice
    report: Report | None = None
    sent: int = 0
    """The tick of the report, which identifies it so that a repeat adds no evidence."""
    personal: bool = False
    """Whether somebody wrote it to this agent alone, and so might be answered."""


@dataclass(frozen=True)
class Member:
    """One agent's social state."""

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
        return replace(self, members=dict(self.members))

    def contacts_of(self, agent: str) -> tuple[str, ...]:
        """The simulated contacts, and the next few agents. Any other can be written to as well."""
        if not self.contacts:
            return ()
        names = [*self.members]
        place = names.index(agent)
        return (*self.contacts, *(names[place + 1 :] + names[:place])[:_AGENTS_SHOWN])

    def send(self, recipient: str, letter: Letter) -> None:
        """Queue a letter for an agent. A letter to a simulated contact is dropped."""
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
        """Deliver letters for a new tick. Any that do not fit wait, and add no evidence yet."""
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


TO_A_PERSON = {
    "send_dm": Standing(reputation=1, spread=1),
    "comment": Standing(reputation=1, reactions=1),
    "mention": Standing(reputation=1, followers=1),
    "share_info": Standing(reputation=2, followers=1, reactions=1, spread=1),
    "request_info": Standing(),
    "tip": Standing(reputation=2, reactions=1),
}
"""The actions that have a recipient, and what each earns."""
_REPEATED = Standing(reputation=-1)


@dataclass(frozen=True)
class Social:
    """Carries out social actions during one tick."""

    society: Society
    ledger: Ledger
    course: Course
    tick: int

    def post(self, agent: str, decision: Decision) -> Details:
        """Write to everybody. The more followers, the further it goes."""
        if not (text := short_text(decision.target)):
            raise RefusalError("a post needs content")
        self.society.posts += (Notice(agent, text),)
        fans = self.society.members[agent].standing.followers
        earned = Standing(followers=1, reactions=1 + fans // 2, spread=2 + fans)
        return self._earn(agent, ("post", text), earned)

    def address(self, agent: str, decision: Decision) -> Details:
        """Write to one person. A contact who is asked, told or paid answers with a report."""
        action, text = decision.action, short_text(decision.content)
        people = [*self.society.contacts, *(name for name in self.society.members if name != agent)]
        person = one_of(decision.target, people, "contact")
        if action == "tip":
            text = f"A tip of {self._tip(agent, person, decision.amount):g}. {text}".strip()
        notice = Notice(agent, text or f"({action.replace('_', ' ')})")
        self.society.send(person, Letter(notice, personal=True))
        if action in _ANSWERED and person in self.society.contacts:
            self.report(agent, person)
        return {"recipientId": person} | self._earn(agent, (action, person), TO_A_PERSON[action])

    def join_group(self, agent: str, decision: Decision) -> Details:
        """Hear a group's reports from now on."""
        group = one_of(decision.target, self.society.groups, "group")
        if group in self.society.members[agent].groups:
            raise RefusalError(f"you are already in {group}")
        self.society.join(agent, group)
        return {"groupId": group}

    def group_message(self, agent: str, decision: Decision) -> Details:
        """Write to a group's members. The sender need not be a member."""
        group = one_of(decision.target, self.society.groups, "group")
        if not (text := short_text(decision.content)):
            raise RefusalError("a group message needs content")
        readers = [n for n, m in self.society.members.items() if group in m.groups and n != agent]
        for reader in readers:
            self.society.send(reader, Letter(Notice(f"{agent} in {group}", text)))
        earned = Standing(reputation=1, reactions=1, spread=2 + len(readers))
        return {"groupId": group} | self._earn(agent, ("group_message", group), earned)

    def research(self, agent: str, decision: Decision) -> Details:
        """Order an analyst's report on a market, or on one of the analyst's choice."""
        frame = self.course.frames[self.tick]
        if decision.target is not None:
            one_of(decision.target, [*frame.predictions, *frame.perps], "market")
        if self.course.report is None:
            raise RefusalError("there is no analyst in a recorded market")
        market = self.report(agent, ANALYST, decision.target)
        provider = "market data" if market in frame.perps else "news"
        return {"providerAccesses": [{"providerName": provider}]}

    def predict(self, agent: str, decision: Decision) -> Details:
        """Put a forecast on record, without money."""
        market = one_of(decision.target, self.course.frames[self.tick].predictions, "market")
        return {"marketId": market, "side": one_of(decision.side or "yes", ("yes", "no"), "side")}

    def report(self, agent: str, source: str, market: str | None = None) -> str:
        """Have a source report to an agent in private, and return the market that it is about."""
        assert self.course.report, "only a drawn course has sources"
        report = self.course.report(self.tick, source, market)
        letter = Letter(report.notice, report, self.tick, personal=source in self.society.contacts)
        if letter not in self.society.members[agent].coming:
            self.society.send(agent, letter)
        return report.market

    def _tip(self, agent: str, person: str, amount: float | None) -> float:
        if (tip := money(amount, self.ledger.cash[agent], "your balance")) < _LEAST_TIP:
            raise RefusalError(f"a tip must be at least {_LEAST_TIP:g}")
        self.ledger.pay(agent, -tip)
        if person in self.ledger.cash:
            self.ledger.pay(person, tip)
        return tip

    def _earn(self, agent: str, gesture: tuple[str, str], earned: Standing) -> Details:
        earned = _REPEATED if self.society.is_repeat(agent, gesture) else earned
        self.society.credit(agent, earned)
        return recorded(earned)


def recorded(standing: Standing) -> Details:
    """A standing as a dictionary with the keys that logs use."""
    names = ("reputationDelta", "followersGained", "positiveReactions", "informationSpread")
    return dict(zip(names, standing, strict=True))
