import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

import ratoon
from ratoon.commands.store import import_logs, windows
from ratoon.core.errors import DataError
from ratoon.store.selection import load_cohorts, stream_logs
from ratoon.store.settings import LogsConfig
from tests.store.samples import babylon_database, record, write


def hours_ago(hours):
    return datetime.now(UTC) - timedelta(hours=hours)


def group(window, size, age, **fields):
    prefix = window + fields.get("scenarioId", "")
    return [
        record(f"{prefix}{n}", window=window, start=hours_ago(age), **fields) for n in range(size)
    ]


def ids(cohorts):
    return [[trajectory.id for trajectory in cohort.trajectories] for cohort in cohorts]


@pytest.fixture(scope="module", params=["files", "sqlite", "postgresql", "babylon"])
def source(request, tmp_path_factory):
    """The same logs in each kind of source. The windows' names run against their order in time."""
    folder = tmp_path_factory.mktemp("logs")
    path = write(
        folder / "logs.jsonl",
        *group("a", 2, 1, steps=3),
        *group("m", 3, 4, scenarioId="y", archetype="Perps_Trader"),
        *group("m", 2, 5, scenarioId="x"),
        *group("z", 2, 10),
        *group("lone", 1, 7),
        record("withheld", window="a", start=hours_ago(1), isTrainingData=False),
        record("exam0", window="a", start=hours_ago(1), isEvaluation=True),
        record("exam1", window="a", start=hours_ago(1), isEvaluation=True, isTrainingData=False),
    )
    if request.param == "files":
        return {"data": path}
    url, babylon = f"sqlite:///{folder / 'store.sqlite'}", request.param == "babylon"
    if request.param != "sqlite":
        cluster = request.getfixturevalue("postgres")
        url = babylon_database(cluster) if babylon else cluster.new_database()
    assert not import_logs(path, database_url=url, babylon=babylon).refused
    return {"database_url": url}


Z, MX, MY, A = ["z0", "z1"], ["mx0", "mx1"], ["my0", "my1", "my2"], ["a0", "a1"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [Z, MX, MY, A]),
        ({"min_agents": 1}, [Z, ["lone0"], MX, MY, A]),
        ({"min_agents": 3}, [MY]),
        ({"min_actions": 3}, [A]),
        ({"lookback_hours": 4.5}, [MY, A]),
        ({"lookback_hours": 1e300}, [Z, MX, MY, A]),
        ({"logged_archetype": " PERPS_trader"}, [MY]),
        ({"max_trajectories": 5}, [MY, A]),
        ({"max_trajectories": 4}, [A]),
    ],
)
def test_every_source_gives_the_same_cohorts_oldest_first(source, settings, expected):
    assert ids(load_cohorts(LogsConfig(**source, **settings)).cohorts) == expected


def test_evaluation_comes_back_apart_and_everything_is_accounted_for(source):
    loaded = load_cohorts(LogsConfig(**source, lookback_hours=8))
    assert ids(loaded.evaluation) == [["exam0", "exam1"]]
    assert loaded.left_out == {
        "marked as not training data": 1,
        "older than --lookback-hours 8": 2,
        "in a group smaller than --min-agents 2": 1,
    }
    listed = windows(**source, lookback_hours=8)
    assert (listed.ready, listed.evaluation, listed.left_out) == (7, 2, loaded.left_out)
    assert len(list(stream_logs(LogsConfig(**source, lookback_hours=8)))) == 13


def test_too_few_is_an_error_that_gives_the_reasons(source):
    with pytest.raises(DataError, match=r"0 trajectories are ready.* beyond --max-trajectories 1"):
        load_cohorts(LogsConfig(**source, max_trajectories=1))
    with pytest.raises(DataError, match="9 trajectories are ready, of at least 10"):
        load_cohorts(LogsConfig(**source, min_trajectories=10))


def test_files_are_deduplicated_as_by_an_import_and_touch_no_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", "unreadable")
    reordered = dict(reversed(record("a").items()))
    path = write(tmp_path / "l.jsonl", record("a"), reordered, record("a", finalPnL=9), record("b"))
    loaded = load_cohorts(LogsConfig(data=path))
    assert [(t.id, t.final_pnl) for t in loaded.cohorts[0].trajectories] == [("a", 0), ("b", 0)]
    assert loaded.refused == (
        f"{path}:3: conflict: the record at {path}:1 has the id 'a' and other content",
    )
    assert list(tmp_path.iterdir()) == [path]


def test_a_trajectory_without_a_time_is_oldest_and_outside_any_look_back(tmp_path):
    undated = [record(name, window="zz", startTime=None) for name in "uv"]
    path = write(tmp_path / "logs.jsonl", *group("a", 2, 1), *undated)
    assert ids(load_cohorts(LogsConfig(data=path)).cohorts) == [["u", "v"], A]
    assert windows(data=path, lookback_hours=2).left_out == {
        "without a start time for --lookback-hours": 2
    }


def test_an_empty_store_says_what_to_do(database_url):
    ratoon.migrate(database_url=database_url)
    with pytest.raises(DataError, match="import some"):
        load_cohorts(LogsConfig(database_url=database_url))


def test_only_what_is_chosen_is_held_in_memory(tmp_path, database_url):
    records = [row for n in range(100) for row in group(f"w{n}-", 2, n, note="x" * 100_000)]
    import_logs(write(tmp_path / "logs.jsonl", *records), database_url=database_url)
    tracemalloc.start()
    loaded = load_cohorts(LogsConfig(database_url=database_url, max_trajectories=2))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ids(loaded.cohorts) == [["w0-0", "w0-1"]]
    assert peak < 4_000_000
