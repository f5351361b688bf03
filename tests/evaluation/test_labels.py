from ratoon.evaluation.breakdowns import coverage, label_tables
from ratoon.evaluation.results import Evaluation, Trial


def answered(*answers):
    trials = (
        Trial(str(n), float(label == said), label=label, prediction=said, probability=probability)
        for n, (label, said, probability) in enumerate(answers)
    )
    return Evaluation("accuracy", tuple(trials))


def test_a_threshold_keeps_all_the_answers_that_tie_at_it():
    evaluation = answered(*[("a", "a", 0.9)] * 7, ("a", "b", 0.9), ("a", "b", 0.5), ("b", "b", 0.4))

    assert coverage(evaluation) == [(0.4, 1.0, 0.8), (0.5, 0.9, 7 / 9), (0.9, 0.8, 7 / 8)]


def test_many_labels_get_their_most_confused_pairs_in_place_of_a_matrix():
    right = [(label, label, 1.0) for label in "abcdefgh"]

    tables = label_tables(answered(*right, ("c", "d", 0.9), ("b", "a", 0.5), ("b", "a", 0.6)))

    assert "What the model chose" not in tables
    assert tables["The most confused pairs"][1:] == [["b", "a", "2"], ["c", "d", "1"]]
