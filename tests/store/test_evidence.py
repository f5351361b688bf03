import pytest

from ratoon.store.database import ConflictError, NotFoundError
from tests.store.samples import AWKWARD, at_once


def test_a_suite_never_changes(store):
    assert (store.evidence.suite("s"), store.evidence.suites()) == (None, [])
    saved = store.evidence.add_suite("s", {"problems": tuple(AWKWARD)})
    assert store.evidence.add_suite("s", {"problems": tuple(AWKWARD)}) == saved
    with pytest.raises(ConflictError, match="never changes"):
        store.evidence.add_suite("s", {"problems": []})
    assert store.evidence.suite("s").content == {"problems": AWKWARD}
    assert store.evidence.suite_names() == ["s"]


def test_of_rival_suites_of_one_name_one_is_kept(store, database_url):
    outcomes = at_once(database_url, lambda own, n: own.evidence.add_suite("s", {"n": n}), 4)
    assert store.evidence.suites() == [o for o in outcomes if not isinstance(o, ConflictError)]
    assert len(store.evidence.suites()) == 1


def test_records_are_listed_by_kind_and_suite_and_the_last_baseline_counts(store):
    evidence = store.evidence
    saved = [evidence.add_evaluation("s", "model", {"n": n}, baseline=n < 2) for n in range(3)]
    other = evidence.add_evaluation("other", "model", {})
    comparison = evidence.add_comparison({"verdict": "better"}, "s")
    assert (evidence.evaluations("s"), evidence.evaluations()) == (saved, [*saved, other])
    assert (evidence.baseline("s"), evidence.baseline("other")) == (saved[1], None)
    assert (evidence.comparisons("s"), evidence.comparisons("other")) == ([comparison], [])
    assert list(map(evidence.get, evidence.ids("evaluation", "s"))) == saved
    for absent in (99, -1, 10**30):
        with pytest.raises(NotFoundError):
            evidence.get(absent)
