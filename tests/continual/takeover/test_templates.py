"""Grouping prompts by their fixed text."""

import random

import pytest

from ratoon.continual.takeover.templates import find_templates, flatten, view

WORDS = [
    "card",
    "lost",
    "money",
    "late",
    "why",
    "fee",
    "abroad",
    "please",
    "my",
    "is",
    "the",
    "pin",
]
PREAMBLE = "".join(f"Rule {n} of the house is long, and is kept. " for n in range(40))
SORT = "Sort the message below. Use billing for fees, and security for anything that was stolen. "
SUM_UP = (
    "Give the gist of the message below, in a line that a busy manager could read at a glance. "
)


def said(n):
    return " ".join(random.Random(n).choices(WORDS, k=8))


def prompt(user, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    return flatten([*messages, {"role": "user", "content": user}])


def groups(*writers, count=60):
    """The templates of some writers' prompts, and for each writer the ones that its prompts fit."""
    prompts = [[write(n) for n in range(count)] for write in writers]
    found = find_templates([text for own in prompts for text in own], [])
    return found, [{t for t in found for text in own if t.slots(text)} for own in prompts]


@pytest.mark.parametrize(
    "writers",
    [
        [lambda n: prompt(said(n), SORT), lambda n: prompt(said(n), SUM_UP)],
        [lambda n: prompt(said(n), PREAMBLE), lambda n: prompt(said(n), PREAMBLE + "In French.")],
        [lambda n: prompt(f"Sort: {said(n)}"), lambda n: prompt(f"Sum up: {said(n)}")],
        [lambda n: prompt(f"Sort: {said(n)}", "Help."), lambda n: prompt(said(n), "Help.")],
        [lambda n: prompt(f"What sort is {said(n)}"), lambda n: prompt(f"Put in French {said(n)}")],
        [
            lambda n, task=task: prompt(f"{PREAMBLE}\n{task}{task.upper()}\n{said(n)}\nGo on.")
            for task in (SORT, SUM_UP)
        ],
    ],
)
def test_different_instructions_are_different_kinds(writers):
    found, fitted = groups(*writers)
    assert len(found) == 2
    assert [len(own) for own in fitted] == [1, 1]
    assert fitted[0] != fitted[1]


@pytest.mark.parametrize(
    "write",
    [
        lambda n: prompt(said(n), f"Today is {['Monday', 'Friday'][n // 30]}. {SORT}"),
        lambda n: prompt(f"{['My card is lost.', 'A fee is wrong.'][n % 2]} {said(n)}", SORT),
        lambda n: prompt(
            "\n".join(f"{'ab'[m % 2]}: {said(m) * 5}" for m in range(n, n + 10)), SORT
        ),
        lambda n: prompt(f"{PREAMBLE}\n{(SORT + SUM_UP) * (n % 2)}\n{said(n)}\nGo on."),
        lambda n: prompt(said(n)),
    ],
    ids=["date", "stock phrases", "moving history", "optional section", "nothing fixed"],
)
def test_what_varies_within_one_task_splits_nothing(write):
    assert len(groups(write)[0]) == 1


def test_the_view_is_what_varies_and_a_changed_prompt_does_not_fit():
    def write(n, day="2027-01-01", ask="Answer in a word."):
        return prompt(f'Is "{said(n)}" from u{n} spam? {ask}', f"It is {day}. Help.")

    [template], _ = groups(write)
    shown = view(template.slots(write(100, day="2028-02-02")))
    assert shown.split("\n") == ["2028-02-02.", f'{said(100)}" from u100']
    assert template.slots(write(100, ask="Answer in French.")) is None


def test_a_further_turn_does_not_pass_for_a_slots_text():
    [template], _ = groups(lambda n: prompt(said(n), SORT))
    turns = [("system", SORT), ("user", "a"), ("assistant", "b"), ("user", "c")]
    assert template.slots(flatten([{"role": r, "content": c} for r, c in turns])) is None
    assert template.slots(prompt("a\x1eassistant\x1fb", SORT)) == ["a assistant b"]
