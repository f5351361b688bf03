import pytest

import ratoon
from ratoon.core.episodes import Episode, Outcome, Turn
from ratoon.integrations.atropos.api import ScoredGroup, read_group

ROW = {
    "tokens": [[5, 6, 7, 8, 9]],
    "masks": [[-100, 6, 7, -100, 9]],
    "scores": [0.5],
    "inference_logprobs": [[1.0, -0.1, -0.2, 1.0, -0.3]],
}
TURNS = (Turn((5,), (6, 7), (-0.1, -0.2)), Turn((5, 6, 7, 8), (9,), (-0.3,)))


def read(**changes):
    return read_group(ROW | changes, vocabulary=100, max_length=8)


def test_a_row_and_an_episode_of_several_turns_convert_both_ways():
    (episode,) = read()
    assert (episode.turns, episode.reward) == (TURNS, 0.5)
    assert ScoredGroup.of([episode]).model_dump(exclude_none=True) == ROW


def test_a_turn_that_the_last_prompt_rewrote_is_not_in_the_row():
    episode = Episode((Turn((4,), (6,), (-1.0,)), TURNS[1]), (), Outcome(1.0))
    assert ScoredGroup.of([episode]).masks == [[-100, -100, -100, -100, 9]]


def test_an_old_mask_of_zeros_and_ones_is_repaired():
    assert read(masks=[[0, 1, 1, 0, 1]]) == read()


def test_a_row_that_should_have_no_advantage_has_no_score():
    assert read(overrides=[{"set_advantage_to_zero": True}])[0].reward is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": []}, "scores: has 0 rows"),
        ({"scores": [float("nan")]}, r"scores\[0\]: .*finite"),
        ({"tokens": []}, "tokens: is empty"),
        ({"tokens": [[5, 6, 7, 8, 100]]}, "tokens.0: has an id that the model lacks"),
        ({"tokens": [[5] * 9]}, "tokens.0: is longer than --max-length"),
        ({"masks": [[-100, 6]]}, "masks.0: has 2 values for 5 tokens"),
        ({"masks": [[6, 7, -100, 9, -100]]}, "masks.0: must hold -100 or the token"),
        ({"masks": [[-100] * 5]}, "masks.0: must mark a prompt"),
        ({"masks": [[1] * 5]}, "masks.0: must mark a prompt"),
        ({"inference_logprobs": [[-0.1, -0.2, 1.0, -0.3, 1.0]]}, "shifted or a placeholder"),
    ],
)
def test_a_broken_group_is_refused_with_its_field(changes, message):
    with pytest.raises(ratoon.DataError, match=message):
        read(**changes)
