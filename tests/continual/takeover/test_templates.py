"""Grouping prompts by their fixed text."""

import random
from functools import partial

import pytest

from ratoon.continual.takeover.answers import Style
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


def groups(*writers, count=100, styles=None):
    """The templates of some writers' prompts, and for each writer the ones that its prompts fit."""
    prompts = [[write(n) for n in range(count)] for write in writers]
    styled = {
        text: styles[at](n) if styles else Style("labels", "ab"[n % 2])
        for at, own in enumerate(prompts)
        for n, text in enumerate(own)
    }
    found = find_templates(styled, [])
    return found, [{t for t in found for text in own if t.slots(text)} for own in prompts]


def check_apart(found, fitted):
    assert len(found) == 2
    assert [len(own) for own in fitted] == [1, 1]
    assert fitted[0] != fitted[1]


@pytest.mark.parametrize(
    "write",
    [
        lambda n, task: prompt(said(n), task),
        lambda n, task: prompt(said(n), f"Be brief. {task}"),
        lambda n, task: prompt(f"{task[:4]}: {said(n)}"),
        lambda n, task: prompt(f"{PREAMBLE}\n{task}{task.upper()}\n{said(n)}\nGo on."),
    ],
)
def test_different_instructions_are_different_kinds(write):
    check_apart(*groups(partial(write, task=SORT), partial(write, task=SUM_UP)))


@pytest.mark.parametrize(
    "other", [lambda _: Style("free text"), lambda n: Style("labels", "xy"[n % 2])]
)
@pytest.mark.parametrize(
    "writers",
    [
        [lambda n: prompt(said(n), PREAMBLE), lambda n: prompt(said(n), PREAMBLE + "In French.")],
        [lambda n: prompt(f"Sort: {said(n)}", "Help."), lambda n: prompt(said(n), "Help.")],
        [lambda n: prompt(f"What sort is {said(n)}"), lambda n: prompt(f"Translate {said(n)}")],
        [lambda n: prompt(f"{said(n)} is it spam"), lambda n: prompt(f"{said(n)} put in French")],
        [lambda n: prompt(f"判断情感。评论{n}"), lambda n: prompt(f"翻译成英文。评论{n}")],
    ],
)
def test_a_slight_difference_is_another_kind_if_the_answers_differ_too(writers, other):
    check_apart(*groups(*writers, styles=[lambda n: Style("labels", "ab"[n % 2]), other]))


def retrieved(n, count):
    return "\n".join(f"{said(k) * 5}." for k in random.Random(n).sample(range(20), count))


@pytest.mark.parametrize(
    "write",
    [
        lambda n: prompt(said(n), f"Today is {['Monday', 'Friday'][n // 50]}. {SORT}"),
        lambda n: prompt(said(n), f"You talk to {'ABCDE'[n % 5]}. {SORT}"),
        lambda n: prompt(f"{['My card is lost.', 'A fee is wrong.'][n % 2]}\n{said(n)}", SORT),
        lambda n: prompt(
            "\n".join(f"{'ab'[m % 2]}: {said(m) * 5}" for m in range(n, n + 10)), SORT
        ),
        lambda n: prompt(f"{PREAMBLE}\n{(SORT + SUM_UP) * (n % 2)}\n{said(n)}\nGo on."),
        lambda n: prompt(f"{retrieved(n, 1)}\n{said(n)}", SORT),
        lambda n: prompt(f"{retrieved(n, 3)}\n{said(n)}", SORT),
        lambda n: prompt(f"{['How do I', 'Why is it'][n % 2]} {said(n)}"),
    ],
)
def test_what_varies_within_one_task_splits_nothing(write):
    assert len(groups(write)[0]) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("You grade. Mark 1 for spam, 24/7.", "You grade. Mark 0 for spam, 24/7."),
        ("Grade. Today is 2027-01-01.", "Grade. Today is 2027-01-01. Answer in French."),
        ("Grade. It is Friday, January 1, 2027 at 9:30 AM", "Grade. It is time to stop"),
    ],
)
def test_a_changed_system_message_does_not_fit(before, after):
    [template], _ = groups(lambda n: prompt(said(n), before))
    assert template.slots(prompt("Hello", before.replace("1, 2027", "12, 2028")))
    assert template.slots(prompt("Hello", after)) is None


def test_the_view_is_what_varies_and_a_changed_prompt_does_not_fit():
    def write(n, day="2027-01-01", ask="Answer in a word."):
        return prompt(f'Is "{said(n)}" from u{n} spam? {ask}', f"It is {day}. Help.")

    [template], _ = groups(write)
    shown = view(template.slots(write(100, day="2028-02-02")))
    assert shown.split("\n") == ["2028-02-02", f'{said(100)}" from u100']
    assert template.slots(write(100, ask="Answer in French.")) is None


def test_a_further_turn_does_not_pass_for_a_slots_text():
    [template], _ = groups(lambda n: prompt(said(n), SORT))
    turns = [("system", SORT), ("user", "a"), ("assistant", "b"), ("user", "c")]
    assert template.slots(flatten([{"role": r, "content": c} for r, c in turns])) is None
    assert template.slots(prompt("a\x1eassistant\x1fb", SORT)) == ["a assistant b"]
