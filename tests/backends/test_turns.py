"""A later turn builds on the keys and values of earlier ones, while they are still true."""

from dataclasses import replace
from itertools import product

import pytest

from ratoon.core.backend import Example, Request, Sampling, Update
from tests.backends.support import ATTENTION_ONLY, count_passes, flat, prefixes

SAMPLING = Sampling(8, temperature=0.8, stop_tokens=tuple(range(0, 250, 5)))
FIRST = [
    Request((*range(10, 30), *range(own, own + 7)), own + n)
    for own in (40, 60, 80, 99)
    for n in range(3)
]


def two_choices(tokens):
    return [(1,), (2, 3), (4,), (6,), (7, 8, 9), (11,), (5,)][len(tokens)]


def next_turn(asked, answers):
    return [
        replace(r, prompt=(*r.prompt, *a.tokens, 31, 32, 33), seed=r.seed + 1000, follow_up=True)
        for r, a in zip(asked, answers, strict=True)
    ]


def converse(backend, constraints):
    """A turn under each constraint. Gives the prompt and the answer of every reply."""
    asked, said = FIRST, []
    for constraint in constraints:
        answers = backend.sample([replace(r, constraint=constraint) for r in asked], SAMPLING)
        said += [(r.prompt, a) for r, a in zip(asked, answers, strict=True)]
        asked = next_turn(asked, answers)
    return said


@pytest.mark.parametrize(
    ("architecture", "cache_tokens"),
    [*product(ATTENTION_ONLY, [30, 200, 16384]), ("convolutions", 30), ("linear_attention", 200)],
)
def test_turns_on_the_tree_are_those_of_the_plain_path(make_backend, architecture, cache_tokens):
    tree = make_backend(architecture, token_budget=32, cache_tokens=cache_tokens)
    turns = [None, None, two_choices, None]

    ours, stock = (
        converse(tree, turns),
        converse(make_backend(architecture, prefix_tree=False), turns),
    )

    assert [answer.tokens for _, answer in ours] == [answer.tokens for _, answer in stock]
    assert flat(a.logprobs for _, a in ours) == pytest.approx(
        flat(a.logprobs for _, a in stock), abs=2e-4
    )


@pytest.mark.parametrize("constraint", [None, two_choices])
@pytest.mark.parametrize("architecture", ["llama", "sliding", "linear_attention"])
def test_over_all_turns_each_distinct_token_is_read_once(make_backend, architecture, constraint):
    backend = make_backend(architecture, cuda_graphs=False)
    passes = count_passes(backend)

    said = converse(backend, [constraint] * 3)

    unread = 3 if constraint else 1
    assert sum(passes) == len(prefixes(prompt + a.tokens[:-unread] for prompt, a in said))


def test_what_is_kept_stays_within_the_budget(make_backend):
    backend = make_backend(cache_tokens=100)

    converse(backend, [None, two_choices, None])

    assert {len(kv) for kv in backend.engine._store.layers.values()} == {100}


def update(backend, _):
    backend.train_step([Example(FIRST[0].prompt, (7, 8, 9), weight=1.0)], Update(0.05))


def another_version(backend, _):
    backend.sample([replace(r, follow_up=True) for r in FIRST], SAMPLING, version="other")


def load(backend, folder):
    backend.load(folder)


def interruption(backend, _):
    def interrupt(*_):
        raise KeyboardInterrupt

    unread = [Request((*r.prompt, 1, 2), 0, follow_up=True) for r in FIRST]
    hook = backend.engine.model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        backend.sample(unread, SAMPLING)


@pytest.mark.parametrize("event", [update, another_version, load, interruption])
def test_nothing_read_with_other_weights_or_half_read_is_used(make_backend, tmp_path, event):
    """A stale cache would answer for the previous adapter of the same name."""
    backend = make_backend()
    backend.freeze("other")
    backend.save(tmp_path)
    update(backend, None)
    second = next_turn(FIRST, backend.sample(FIRST, SAMPLING))

    event(backend, tmp_path)

    answers = backend.sample(second, SAMPLING)
    assert answers == backend.sample([replace(r, follow_up=False) for r in second], SAMPLING)


def test_a_version_that_is_frozen_anew_is_read_anew(make_backend):
    backend = make_backend()
    backend.freeze("kept")
    update(backend, None)
    second = next_turn(FIRST, backend.sample(FIRST, SAMPLING, version="kept"))

    backend.freeze("kept")

    assert backend.sample(second, SAMPLING, version="kept") == backend.sample(second, SAMPLING)


@pytest.mark.parametrize("constraint", [None, two_choices])
def test_new_episodes_are_the_same_to_the_last_bit_whatever_ran_before(make_backend, constraint):
    """A resumed run has not had the validation, or the step without an update, before it."""
    resumed, uninterrupted = (make_backend(cuda_graphs=False) for _ in range(2))
    converse(uninterrupted, [None, two_choices])
    ours, theirs = count_passes(resumed), count_passes(uninterrupted)

    assert converse(resumed, [constraint] * 2) == converse(uninterrupted, [constraint] * 2)
    assert ours == theirs
