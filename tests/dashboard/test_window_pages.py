"""Windows, their agents in rank order, and an agent's steps."""

import json
import re
from datetime import timedelta

import ratoon
from ratoon.dashboard.pages import PAGE_SIZE
from ratoon.store.selection import left_out, select
from ratoon.store.settings import LogsConfig
from ratoon.store.store import Store
from ratoon.store.tables import trajectories
from ratoon.store.windows import count_states, list_windows
from tests.dashboard.dashboards import Reader, add_call
from tests.store.samples import AWKWARD, NOON, logged


def test_the_databases_counts_are_those_of_selection(database_url):
    with Store(database_url) as store:
        store.add(
            [
                *(logged(f"pair {n}", scenarioId="a") for n in range(2)),
                logged("alone", scenarioId="b"),
                logged("no peer of it", scenarioId="b", isTrainingData=False),
                logged("test", scenarioId="b", isEvaluation=True),
                logged("empty", steps=0),
            ]
        )
        for reward, name in [(1, "a"), (0, "a"), (None, "a"), (1, "a:gate"), (1, "a:kind-1")]:
            add_call(store, reward, name=name, window="w")
        for call, verdicts in {"overruled": ["good", "bad"], "upheld": ["bad", "good"]}.items():
            add_call(store, 1, id=call, window="w")
            for verdict in verdicts:
                store.corrections.add(call, verdict)

        [counts], windows, size = list_windows(store.tables, 0, 5)
        count_states(store.tables, [counts], ())
        chosen = select(store.entries(), LogsConfig(), None)

    assert (windows, size, counts.start) == (1, 13, NOON)
    assert (counts.ready, counts.evaluation) == (sum(len(w.ready) for w in chosen), 1) == (5, 1)
    assert counts.left_out == left_out(chosen)


def test_what_a_round_took_is_used_until_it_is_given_back(database_url, runs):
    with Store(database_url) as store:
        store.add([logged(name, window="noon") for name in ("t1", "t2", "late")])
        for n in range(4):
            add_call(store, n or None, id=f"c{n}", window="now")
        details = {"windows": ["noon", "now"]}
        begun = store.ledger.begin("bot", ["t1", "t2", "c1", "c2"], "training", details)
        store.ledger.begin("bot:kind-1", ["c0"], "training")
        reader = Reader(store, runs)

        assert re.search(
            "now .* 4 3 used 1 ready bot, round 1 training "
            "noon .* 3 2 used 1 of a window that a round has used",
            reader.read("/windows"),
        )
        store.ledger.advance(begun, "declined", finish=True, release=True)
        assert re.search("now .* 1 used 3 ready .* noon .* 3 3 ready", reader.read("/windows"))


def test_agents_stand_in_the_order_that_score_gives(database_url, runs):
    profits = {"ada": 5.0, "bob": -2.0, "cy": 9.0, "di": 5.0}
    with Store(database_url) as store:
        store.add([logged(f"t-{a}", agentId=a, finalPnL=pnl) for a, pnl in profits.items()])
        [cohort] = ratoon.score(database_url=database_url).cohorts
        for user, reward in [("eve", None), ("fay", -1), ("gus", 2), ("hal", 2)]:
            add_call(store, reward, user=user, id=f"t-{user}", window="w", scenario=AWKWARD[3])

        page = Reader(store, runs).read("/windows", "w")

    assert re.findall(r"t-(\w+) (\S+)", page) == [
        *((each.agent_id, str(each.rank)) for each in cohort.trajectories),
        *[("gus", "1"), ("hal", "1"), ("fay", "3"), ("eve", "\N{EN DASH}")],
    ]


def test_every_window_and_every_rank_is_within_reach(reader, local):
    count = PAGE_SIZE + 1
    local.add([logged(f"t{n}", window=f"w{n}", start=NOON - timedelta(n)) for n in range(count)])
    local.add([logged(f"u{n}", window="w0", finalPnL=n + 1.0) for n in range(count)])

    listed = reader.read("/windows") + reader.read("/windows", "Next")

    assert re.findall(r"\bw(\d+)", listed) == list(map(str, range(count)))
    assert reader.read(f"/windows?page={10**30}") == reader.read("/windows", "Next")
    assert re.search("u0 21 1 .* t0 22 0", reader.read("/windows", "w0", "The lower ranks"))


def test_a_step_says_what_the_agent_saw_said_did_and_earned(reader, local):
    call = {"systemPrompt": "Trade.", "userPrompt": "Move?", "response": "Buy", "reasoning": "Up"}
    action = {"actionType": "buy", "parameters": {"size": 7}, "success": False, "error": "Closed"}
    step = {"environmentState": {"agentPnL": 1}, "llmCalls": [call], "action": action, "reward": -1}
    local.add([logged("t", stepsJson=json.dumps([step]), finalPnL=4.0)])

    assert re.search(
        r"Profit 3 .* Earned reward -1 profit \+3 .* agentPnL 1 Saw .* Trade. user Move\? "
        "Said .* Reasoning Up Buy Did buy failed Closed Parameters size 7",
        reader.read("/windows", "w", "ada"),
    )


def test_a_damaged_record_is_told_beside_the_others(reader, local):
    local.add([logged("whole"), logged("broken")])
    damage = trajectories.update().where(trajectories.c.id == "broken").values(record="{")
    local.tables.write("test", lambda connection: connection.execute(damage))

    assert re.search("row 'broken'.* ada whole 1", reader.read("/windows", "w"))
    assert "broken" in reader.get("/trajectory?id=broken").text
