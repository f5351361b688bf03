"""Demonstrations that do not fit are shortened or left out, and always counted."""

import pytest

from ratoon.core.episodes import Chat, Problem
from ratoon.core.errors import DataError
from ratoon.rollout.replay import demonstrate
from ratoon.tokens import Renderer
from tests.models import make_tokenizer

RENDERER = Renderer(make_tokenizer())


def problem(name, question, answer):
    messages = {"role": "user", "content": question}, {"role": "assistant", "content": answer}
    return Problem(name, demonstration=Chat(messages))


def test_an_example_whose_prompt_alone_fills_the_limit_is_skipped_and_counted(caplog):
    """Truncating it would leave no token to train, and a loss of 0/0."""
    problems = [problem("long", "x" * 50, "yes"), problem("short", "x", "yes"), Problem("bare")]

    groups = demonstrate(problems, RENDERER, max_length=50)

    assert [group.problem.id for group in groups] == ["short"]
    assert "prompt alone fills 50 tokens (--max-length, or the model's context): 1" in caplog.text
    assert "no answer to imitate: 1" in caplog.text


def test_a_long_answer_is_shortened_without_teaching_the_model_to_end_there(caplog):
    (group,) = demonstrate([problem("long", "x", "y" * 50)], RENDERER, max_length=50)

    (turn,) = group.episodes[0].turns
    assert RENDERER.decode(turn.tokens) == "y" * (50 - len(turn.prompt))
    assert turn.cut_off
    assert "answers shortened" in caplog.text


def test_data_of_which_nothing_fits_is_an_error():
    with pytest.raises(DataError, match=r"No usable example is left.*--max-length"):
        demonstrate([problem("long", "x" * 50, "yes")], RENDERER, max_length=50)
