import pytest

from ratoon.store.database import ConflictError
from tests.store.samples import at_once


def test_a_key_is_claimed_once_unless_its_round_releases_it(store):
    ledger = store.ledger
    first = ledger.begin("m", ["a", "b"], "training", {"output": "runs/1"})
    with pytest.raises(ConflictError, match="not finished"):
        ledger.begin("m", ["c"], "training")
    first = ledger.advance(first, "promoted", {"version": 1}, finish=True)
    assert first.details == {"output": "runs/1", "version": 1}
    with pytest.raises(ConflictError, match="claimed 'b'"):
        ledger.begin("m", ["b", "c"], "training")

    second = ledger.begin("m", ["c"], "training")
    assert (ledger.claimed("m"), ledger.claimed("m", 2)) == ({"a", "b", "c"}, {"c"})
    second = ledger.advance(second, "failed", finish=True, release=True)
    other = ledger.begin("other", ["a"], "training")
    assert ledger.claimed("m") == {"a", "b"}
    assert (ledger.rounds("m"), ledger.rounds()) == ([first, second], [first, second, other])


def test_of_rivals_one_begins_a_round_and_one_moves_it_on(store, database_url):
    def winners(work):
        return [o for o in at_once(database_url, work, 4) if not isinstance(o, ConflictError)]

    [begun] = winners(lambda own, n: own.ledger.begin("m", [str(n)], "training"))
    [moved] = winners(lambda own, n: own.ledger.advance(begun, "comparing", {"by": n}))
    assert store.ledger.rounds() == [moved]
    assert len(store.ledger.claimed("m")) == 1
