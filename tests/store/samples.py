"""Small logs and captures, an empty table like Babylon's, and ways to work on a store."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from ratoon.store.captures import Capture
from ratoon.store.database import Database
from ratoon.store.records import restore
from ratoon.store.store import Store
from tests.postgres import execute

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
AWKWARD = [
    "a\0b",
    "half \ud83d",
    r"spelled \u0000 \ud83d \x00",
    "'); DROP TABLE x; -- %s :a ?",
    "é😀",
]

_TABLE = """
CREATE TABLE "User" (id text PRIMARY KEY);
INSERT INTO "User" VALUES ('ada');
CREATE TABLE trajectories (
    id text PRIMARY KEY, "trajectoryId" text NOT NULL UNIQUE,
    "agentId" text NOT NULL REFERENCES "User" (id),
    "stepsJson" text NOT NULL, "rewardComponentsJson" text NOT NULL, "metricsJson" text NOT NULL,
    "metadataJson" text NOT NULL, "finalStatus" text NOT NULL, "aiJudgeReasoning" text,
    "trainedInBatch" text, "windowId" varchar(50), "episodeId" varchar(100),
    "scenarioId" varchar(100), "batchId" varchar(100), "durationMs" integer NOT NULL,
    "windowHours" integer NOT NULL DEFAULT 1, "episodeLength" integer NOT NULL,
    "tradesExecuted" integer, "postsCreated" integer, "totalReward" double precision NOT NULL,
    "finalBalance" double precision, "finalPnL" double precision, "aiJudgeReward" double precision,
    "isTrainingData" boolean NOT NULL DEFAULT true, "isEvaluation" boolean NOT NULL DEFAULT false,
    "usedInTraining" boolean NOT NULL DEFAULT false, "startTime" timestamp(3) NOT NULL,
    "endTime" timestamp(3) NOT NULL, "judgedAt" timestamp(3),
    "createdAt" timestamp(3) NOT NULL DEFAULT now(), "updatedAt" timestamp(3) NOT NULL
)
"""


def babylon_database(cluster, *, archetypes=True):
    """The URL of a new database with Babylon's table, in its later revision or its earlier."""
    url = cluster.new_database()
    execute(url, _TABLE)
    if archetypes:
        execute(url, 'ALTER TABLE trajectories ADD archetype varchar(50), ADD "packId" text')
    return url


def record(name, *, window="w", start=NOON, steps=1, reply='{"action":"wait"}', **fields):
    call = {"model": "m", "systemPrompt": "Trade.", "userPrompt": "Move?", "response": reply}
    action = {"actionType": "wait", "parameters": {"archetype": "degen"}, "success": True}
    step = {"environmentState": {"agentBalance": 100.5}, "llmCalls": [call], "action": action}
    return {
        "trajectoryId": name,
        "agentId": "ada",
        "windowId": window,
        "startTime": start.isoformat(),
        "endTime": (start + timedelta(minutes=5)).isoformat(),
        "totalReward": 0.0,
        "finalPnL": 0.0,
        "stepsJson": json.dumps([{"stepNumber": n, **step} for n in range(steps)]),
        "metricsJson": json.dumps({"tradesExecuted": 0}),
        **fields,
    }


def logged(name, **fields):
    return restore(json.dumps(record(name, **fields)), "memory")


def write(path, *records):
    """A file with a line for each record. A text is written as it is."""
    lines = [line if isinstance(line, str) else json.dumps(line) for line in records]
    path.write_text("\n".join(lines) + "\n")
    return path


def capture(reply="Hello.", **fields):
    return Capture(**{"messages": [{"role": "user", "content": "Hi"}], "reply": reply} | fields)


def run(url, work):
    """Do ``work`` with a connection, behind the store's back."""
    database = Database(url)
    try:
        return database.transact(work)
    finally:
        database.close()


def at_once(url, work, count):
    """What ``work(store, n)`` returns or raises, in threads that share only the database."""
    start = threading.Barrier(count)

    def one(n):
        with Store(url) as store:
            start.wait(60)
            return work(store, n)

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(one, n) for n in range(count)]
    return [future.exception() or future.result() for future in futures]
