import json

import pytest

from ratoon.commands.store import import_logs
from ratoon.core.errors import ConfigError, DataError
from ratoon.formats.json_text import MAX_RECORD_CHARS
from ratoon.store.selection import stream_logs
from ratoon.store.settings import LogsConfig
from ratoon.store.store import Store
from tests.store.samples import record, write


def counts(result):
    return result.read, result.imported, result.duplicates, result.rejected


@pytest.fixture
def mixed(tmp_path):
    """Two sound records, a repeat in another layout, a conflict and three that cannot be used."""
    return write(
        tmp_path / "mixed.jsonl",
        record("a"),
        '{"trajectoryId": "cut',
        record("wrong", finalPnL="much"),
        {"trajectory": dict(reversed(record("a").items())), "llmCalls": []},
        record("a", finalPnL=7),
        record("x" * 300),
        record("b"),
    )


def test_broken_records_are_named_and_the_others_imported_once(mixed, database_url):
    first = import_logs(mixed, database_url=database_url)
    assert counts(first) == (7, 2, 1, 4)
    cut, wrong, conflict, long = first.refused
    assert cut.startswith(f"{mixed}:2: not valid JSON")
    assert wrong.startswith(f"{mixed}:3: finalPnL: ")
    assert conflict.startswith(f"{mixed}:5: final_pnl: conflict")
    assert long.startswith(f"{mixed}:6: trajectoryId: ")
    assert counts(import_logs(mixed, database_url=database_url)) == (7, 0, 3, 4)
    with Store(database_url) as store:
        assert [json.loads(item.text) for item in store.read()] == [record("a"), record("b")]


def test_a_dry_run_foretells_the_import_and_writes_nothing(mixed, database_url, tmp_path):
    assert counts(import_logs(mixed, dry_run=True, database_url=database_url)) == (7, 2, 1, 4)
    assert list(tmp_path.iterdir()) == [mixed]
    with Store(database_url) as store:
        assert store.version == 0
    import_logs(write(tmp_path / "a.jsonl", record("a")), database_url=database_url)
    rehearsed = import_logs(mixed, dry_run=True, database_url=database_url)
    assert (
        counts(rehearsed) == counts(import_logs(mixed, database_url=database_url)) == (7, 1, 2, 4)
    )


def test_records_past_the_limits_are_refused_alone(tmp_path, database_url):
    deep = '{"trajectoryId": "deep", "steps": ' + "[" * 5000 + "]" * 5000 + "}"
    long = record("long", note="x" * MAX_RECORD_CHARS)
    path = write(tmp_path / "logs.jsonl", record("a"), deep, long, record("b"))
    result = import_logs(path, database_url=database_url)
    assert counts(result) == (4, 2, 0, 2)
    assert "nested" in result.refused[0]
    assert "longer than" in result.refused[1]


def test_import_export_and_import_again_loses_nothing(tmp_path, database_url):
    records = [record(f"t{n:03}", reply="\0 \ud83d", unknown=[n, None]) for n in range(600)]
    import_logs(write(tmp_path / "first.jsonl", *records), database_url=database_url)
    texts = [item.text for item in stream_logs(LogsConfig(database_url=database_url))]
    assert list(map(json.loads, texts)) == records
    again = import_logs(write(tmp_path / "second.jsonl", *texts), database_url=database_url)
    assert counts(again) == (600, 0, 600, 0)


def test_a_check_allows_a_thousandth_and_writes_nothing(tmp_path, database_url):
    import_logs(write(tmp_path / "a.jsonl", record("a"), record("b")), database_url=database_url)
    near, far = record("a", finalPnL=0.0009), record("b", finalPnL=0.002)
    path = write(tmp_path / "b.jsonl", near, far, record("c"))
    result = import_logs(path, check=True, database_url=database_url)
    assert counts(result) == (3, 0, 1, 2)
    assert "final_pnl" in result.refused[0]
    assert "no row has the id 'c'" in result.refused[1]
    assert counts(import_logs(path, database_url=database_url)) == (3, 1, 0, 2)


def test_a_mistyped_path_or_database_stops_it_before_any_work(mixed, tmp_path):
    url = f"sqlite:///{tmp_path / 'store.sqlite'}"
    with pytest.raises(DataError, match="no such file or folder"):
        import_logs(mixed, tmp_path / "absent", database_url=url)
    with pytest.raises(ConfigError, match="--babylon"):
        import_logs(mixed, babylon=True, database_url=url)
    assert list(tmp_path.iterdir()) == [mixed]
