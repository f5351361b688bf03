"""Time the dashboard's pages over a store of many captured calls.

    python -m benchmarks.dashboard sqlite --calls 1000000
    python -m benchmarks.dashboard postgresql --calls 1000000

The store is filled in bulk with the rows that capturing would write: short questions of made-up
words with Zipf's frequencies, from 20,000 users over 90 days. Each page is then asked for three
times, from the request to the last byte of its HTML. PostgreSQL is a throwaway cluster with its
default settings, less fsync. Everything lies in a temporary folder, which is removed.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from pathlib import Path

import sqlalchemy as sql
from fastapi.testclient import TestClient

from ratoon.dashboard.app import dashboard
from ratoon.store import tables
from ratoon.store.call_index import entry_of
from ratoon.store.store import Store
from tests.postgres import Cluster, execute

BEGINNING, SPAN = datetime(2026, 1, 1, tzinfo=UTC), timedelta(days=90)
WORDS = [f"word{rank}" for rank in range(50_000)]
ODDS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
SYSTEM = {"role": "system", "content": "Route the customer's message."}
BATCH, CORRECTIONS = 20_000, 200

PAGES = {
    "the list": "/calls",
    "the list, half-way down": "/calls?after=call-{half}",
    "a word in every call": "/calls?words=customer",
    "two common words": "/calls?words=word1+word2",
    "a rare word": "/calls?words=word40000",
    "a word in only the oldest call": "/calls?words=needle+customer",
    "a word in only the older half": "/calls?words=winter",
    "a word in no call": "/calls?words=absent",
    "a kind": "/calls?kind=default:kind-3",
    "a version": "/calls?version=1",
    "a user": "/calls?user=user-7",
    "a reward": "/calls?min_reward=0.9",
    "a reward that no call has": "/calls?min_reward=2",
    "a day": "/calls?since=2026-01-10T00:00&until=2026-01-11T00:00",
    "a word and three filters": "/calls?words=word9&kind=default&version=2&max_reward=0.5",
    "a word in every call, and that reward": "/calls?words=customer&min_reward=2",
    "the queue": "/calls?show=queue",
    "a kind's queue": "/calls?show=queue&kind=default:kind-3",
    "the corrected": "/calls?show=corrected",
    "a call in the queue": "/call?id=call-{half}&show=queue",
    "the windows": "/windows",
}


def rows_of(number: int, count: int, rng: random.Random) -> Iterator[tuple[str, dict]]:
    """A call's row in each table, with values as the database's driver takes them."""
    key, user, when = (
        f"call-{number}",
        f"user-{rng.randrange(20_000)}",
        BEGINNING + SPAN / count * number,
    )
    words = rng.choices(WORDS, cum_weights=ODDS, k=16)
    words += ["needle"] * (number == 0) + ["winter"] * (number < count / 2)
    note = {"seconds": 0.4, "confidence": round(rng.random(), 4)}
    if number % 2:
        note |= {"kind": f"default:kind-{rng.randrange(5)}", "agrees": rng.random() > 0.01}
    version, reward = 4 * number // count, rng.random() if number % 3 else None
    call = {
        "ratoon": note,
        "callId": key,
        "messages": [SYSTEM, {"role": "user", "content": " ".join(words[4:])}],
        "response": " ".join(words[:4]),
        "modelVersion": version,
    }
    record = json.dumps({"timestamp": when.isoformat(), "llmCalls": [call]})
    entry = entry_of(key, when, call, "default", user) | {"reward": reward}
    start = when.replace(tzinfo=None).isoformat(" ", "microseconds")
    labels = {"name": "default", "version": version, "arm": "live", "user_id": user}
    place = {"window_id": f"default/{start[:13]}", "start": start, "step_count": 1}
    scored = {"size": len(record), "reward": reward, "rewarded": reward and start}
    yield tables.episodes.name, {"id": key} | labels | place | scored
    yield tables.calls.name, {"id": key, "trajectory_id": key, "step": 0, "record": record}
    yield tables.call_words.name, {"rowid": entry["number"], "words": entry.pop("words")}
    yield tables.call_index.name, entry


def write(connection: sql.Connection, batch: dict[str, list[dict]]) -> None:
    cursor = connection.connection.cursor()
    for table, rows in batch.items():
        into, values = f"{table} ({', '.join(rows[0])})", (tuple(row.values()) for row in rows)
        if connection.dialect.name == "sqlite":
            cursor.execute("PRAGMA cache_size = -500000")
            cursor.executemany(
                f"INSERT INTO {into} VALUES ({','.join('?' * len(rows[0]))})", values
            )
        else:
            cursor.execute("SET LOCAL gin_pending_list_limit = '64MB'")
            with cursor.copy(f"COPY {into} FROM STDIN") as copy:
                for row in values:
                    copy.write_row(row)


def fill(store: Store, count: int) -> None:
    store.migrate()
    rng, database = random.Random(0), store.tables.database

    def write_all(connection: sql.Connection) -> None:
        for first in range(0, count, BATCH):
            batch: dict[str, list[dict]] = {}
            for number in range(first, min(first + BATCH, count)):
                for table, row in rows_of(number, count, rng):
                    batch.setdefault(table, []).append(row)
            write(connection, batch)

    database.transact(write_all)
    for number in rng.sample(range(count), CORRECTIONS):
        store.corrections.add(f"call-{number}", "bad")
    store.close()  # so that the pages' connections have the default cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--calls", type=int, default=50_000)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{folder / 'store.sqlite'}"
        if arguments.database == "postgresql":
            url = stack.enter_context(Cluster()).new_database()
        began = time.perf_counter()
        fill(Store(url), arguments.calls)
        if arguments.database == "postgresql":
            execute(url, "VACUUM ANALYZE")  # as autovacuum would have, over 90 days
        print(f"Stored {arguments.calls:,} calls in {time.perf_counter() - began:.0f} s.")
        measure(stack.enter_context(Store(url)), folder, arguments.calls)


def measure(store: Store, folder: Path, count: int) -> None:
    client = TestClient(dashboard(store, folder, "default"))
    print(f"{'Seconds to open':<40}{'first':>7}{'best':>7}{'calls':>7}")
    for name, path in PAGES.items():
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            page = client.get(path.format(half=count // 2)).raise_for_status()
            seconds.append(time.perf_counter() - began)
        shown = page.text.count('<li id="call-')
        print(f"{name:<40}{seconds[0]:>7.3f}{min(seconds):>7.3f}{shown:>7}", flush=True)


if __name__ == "__main__":
    main()
