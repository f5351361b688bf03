"""Reading a run's files while they grow, and after damage."""

import json

from hypothesis import given
from hypothesis import strategies as st

from ratoon.dashboard import journal
from ratoon.dashboard import journal as curves
from ratoon.dashboard.journal import END, Curves, Place, SortedLines
from ratoon.evaluation.charts import MAX_POINTS
from ratoon.training.journal import Journal

DAMAGE = [b"\n", b"[1]\n", b'{"step": "2"}\n', b'{"step": 1, "group": null}\n', b'{"st\xff\n']
places = st.builds(Place, st.integers(0, 5), st.integers(0, 3))


def as_line(**fields):
    return json.dumps(fields).encode() + b"\n"


def losses(path, values, first=1):
    with path.open("ab") as file:
        for step, value in enumerate(values, first):
            file.write(as_line(step=step, stage="sft", **{"train/loss": value}))


def counting(monkeypatch, module):
    parsed, parse = [], journal.parse
    monkeypatch.setattr(module, "parse", lambda text: parsed.append(text) or parse(text))
    return parsed


@given(st.lists(st.tuples(places, st.sampled_from([b"", b"", *DAMAGE]))), places, places)
def test_bisection_finds_what_a_full_reading_would(tmp_path_factory, entries, start, stop):
    path = tmp_path_factory.mktemp("run") / "rollouts.jsonl"
    entries.sort()
    lines = [place._asdict() | {"n": n} for n, (place, _) in enumerate(entries)]
    texts = [as_line(**line) + damage for line, (_, damage) in zip(lines, entries, strict=True)]
    path.write_bytes(b"".join(texts) + b'{"step": 9}')
    earlier = [line for line in lines if Place.of(line) < start]
    later = lines[len(earlier) :]

    found = SortedLines(path)

    assert found.before(start) == (earlier[-1] if earlier else None)
    assert found.before(END) == (lines[-1] if lines else None)
    assert found.first(start) == (later[0] if later else None)
    wanted = [line for line in later if Place.of(line) < stop]
    assert list(filter(None, found.between(start, stop))) == wanted


def test_a_group_is_found_among_many_without_reading_them(tmp_path, monkeypatch):
    path = tmp_path / "rollouts.jsonl"
    path.write_bytes(b"".join(as_line(step=n // 10, group=n % 10) for n in range(20_000)))
    parsed = counting(monkeypatch, journal)

    found = SortedLines(path).between(Place(1234, 5), Place(1234, 6))

    assert found == [{"step": 1234, "group": 5}]
    assert len(parsed) < 30


def test_a_half_written_line_joins_the_curve_once_it_is_whole(tmp_path):
    path = tmp_path / "metrics.jsonl"
    followed = Curves(path)
    assert followed.read() == ({}, 0)
    losses(path, [3.0, 2.0])
    whole = path.read_bytes()

    path.write_bytes(whole[:-9])
    drawn, damaged = followed.read()
    assert (drawn["sft"][0].last, damaged) == (3.0, 0)

    path.write_bytes(whole)
    drawn, damaged = followed.read()
    assert (drawn["sft"][0].last, damaged) == (2.0, 0)


def test_damaged_lines_are_counted_and_values_that_are_no_numbers_are_not_drawn(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"".join(DAMAGE) + b"[" * 100_000 + b"\n" + as_line(step=1))
    losses(path, [4.0, float("nan"), float("inf"), "high", None, 10**400, 1.0])

    drawn, damaged = Curves(path).read()

    assert damaged == len(DAMAGE) + 2
    assert drawn["sft"][0].points == [(1, 4.0), (7, 1.0)]
    assert drawn["sft"][0].note == "Values that are not finite, and are left out: 4."


def test_a_resume_that_makes_steps_again_replaces_them_in_the_curve(tmp_path):
    path = tmp_path / "metrics.jsonl"
    losses(path, [5.0, 9.0, 9.0])
    followed = Curves(path)
    followed.read()

    Journal(tmp_path, step=1)
    losses(path, [4.0, 3.0, 2.0], first=2)

    (loss,) = followed.read()[0]["sft"]
    assert loss.points == [(1, 5.0), (2, 4.0), (3, 3.0), (4, 2.0)]


def test_a_long_run_is_read_once_and_keeps_its_spikes_and_each_validation(tmp_path, monkeypatch):
    path = tmp_path / "metrics.jsonl"
    losses(path, [{77: 9.0, 2345: 0.0}.get(n, 1 + n % 7 / 10) for n in range(2998)])
    with path.open("ab") as file:
        file.write(as_line(step=2999, stage="sft", **{"validation/score": 0.25}))
        file.write(as_line(step=3000, stage="sft", **{"validation/score": 0.5}))
    followed = Curves(path)
    followed.read()
    parsed = counting(monkeypatch, curves)

    losses(path, [1.0, 0.125], first=3001)
    validation, loss = followed.read()[0]["sft"]

    assert len(parsed) == 2
    assert validation.points == [(2999, 0.25), (3000, 0.5)]
    assert {(1, 1.0), (78, 9.0), (2346, 0.0), (3002, 0.125)} <= {*loss.points}
    assert MAX_POINTS / 3 < len(loss.points) <= MAX_POINTS
