import asyncio
import json
import random

import httpx
import pytest

from ratoon.core.actions import Decision
from ratoon.core.errors import ServiceError
from ratoon.core.observations import Observation
from ratoon.integrations.babylon import world as bridge_records
from ratoon.integrations.babylon.world import ACTIONS_PER_TICK, EndlessWorld
from ratoon.market import AGENTS
from ratoon.services import BridgeClient
from ratoon.services.bridge_messages import SEEDS
from tests.bridges import own_server

NPC = "npc-000"
BET = {"type": "buy_yes", "marketId": "m1", "amount": 50}


@pytest.fixture(scope="module")
def url():
    with own_server("medium") as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        client.post("/init", json={"numNPCs": 3, "seed": 0, "archetypes": ["degen", "trader"]})
        yield client


def execute(http, action, npc=NPC):
    return http.post("/execute", content=json.dumps({"npcId": npc, "action": action})).json()


def view(http):
    return http.get(f"/scenario/{NPC}").json()


def rounded(seen: Observation):
    numbers = json.dumps(seen, default=vars)
    return json.loads(numbers, parse_float=lambda text: round(float(text), 7)) | {"tick": None}


@pytest.mark.parametrize("agent", ["informed", "random"])
def test_our_client_sees_and_does_just_what_it_would_in_the_simulator(url, agent):
    async def play():
        client, twin, luck = BridgeClient(url), EndlessWorld("medium", 5, "ab"), random.Random(0)
        npcs = await client.start(2, 5)
        for _ in range(8):
            for npc in npcs:
                seen = await client.observe(npc)
                assert rounded(seen) == rounded(twin.observe(npc))
                decision = AGENTS[agent](seen, luck)
                refusals = (
                    (await client.act(npc, decision)).refusal,
                    twin.act(npc, decision).refusal,
                )
                assert refusals[0] is refusals[1] is None or all(refusals)
            await client.tick()
            twin.tick()
        await client.verify()
        return seen.balance

    assert asyncio.run(play()) != 1000


def test_social_actions_and_leverage_reach_our_server(url, http):
    async def play():
        client = BridgeClient(url)
        await client.start(2, 0)
        ticker = (await client.observe(NPC)).perps[0].ticker
        for decision in (
            Decision("post", "Hello all"),
            Decision("send_dm", "npc-001", content="Hello you"),
            Decision("research"),
            Decision("tip", "Ada", 5.0),
            Decision("open_perp", ticker, 20.0, "long", 5.0),
        ):
            assert (await client.act(NPC, decision, "half a pair: \ud800")).refusal is None
        await client.tick()
        return await client.observe("npc-001")

    seen = asyncio.run(play())
    assert "Hello all" in [post.text for post in seen.posts]
    assert "Hello you" in [message.text for message in seen.messages]
    assert http.get("/trajectories").json()["trajectories"][-1]["action"]["leverage"] == 5


def test_any_action_of_the_simulator_can_be_sent_with_the_protocols_own_fields(http):
    ticker = view(http)["marketState"]["perpMarkets"][0]["ticker"]
    for action in (
        {"type": "post", "content": "Hello all"},
        {"type": "predict", "marketId": "m1", "side": "no"},
        {"type": "open_perp", "ticker": ticker, "side": "short", "amount": 20},
        {"type": "close_perp", "ticker": ticker, "amount": 20},
    ):
        assert execute(http, action).get("error") is None
    reckless = {"type": "open_perp", "ticker": ticker, "side": "long", "amount": 20, "leverage": 99}
    assert "leverage" in execute(http, reckless)["error"]


def test_answers_have_the_fields_of_both_revisions(http):
    health, npcs = http.get("/health").json(), http.get("/npcs").json()
    assert (health["tickCount"], health["tickNumber"], health["npcCount"]) == (0, 0, 3)
    assert health["seed"] == 0
    assert [npc["archetype"] for npc in npcs["npcs"]] == ["degen", "trader", "degen"]
    assert npcs["npcs"][0] == {"npcId": NPC, "id": NPC, "archetype": "degen", "balance": 1000}
    all_views = http.get("/scenarios").json()
    assert all_views["count"] == npcs["count"] == 3
    market = all_views["scenarios"][0]["marketState"]["predictionMarkets"][0]
    assert market["title"] == market["question"]
    assert 1 < market["yesPrice"] == pytest.approx(100 - market["noPrice"])
    outcome = execute(http, BET)
    assert (outcome["success"], outcome["pnl"], outcome["newBalance"]) == (True, 0, 950)
    assert outcome["newPositions"][0]["marketType"] == "prediction"
    assert {"reputationDelta", "reputation_delta"} < outcome["socialImpact"].keys()
    assert http.post("/tick").json()["marketChanges"][0].keys() == {
        "ticker",
        "priceChange",
        "volume",
    }
    assert http.post("/init").json()["npcIds"][-1] == "npc-019"


@pytest.mark.parametrize(
    ("closing", "left"),
    [({"type": "close_position"}, []), ({"type": "close_short", "amount": 10}, [30])],
)
def test_a_perp_is_closed_whole_or_in_part_by_its_ticker(http, closing, left):
    ticker = {"ticker": view(http)["marketState"]["perpMarkets"][0]["ticker"]}
    execute(http, {"type": "open_short", "amount": 40} | ticker)
    outcome = execute(http, closing | ticker)
    assert [position["size"] for position in outcome["newPositions"]] == left
    assert outcome["newBalance"] == pytest.approx(1000 - sum(left) + outcome["pnl"])


@pytest.mark.parametrize(
    "action",
    [
        *(BET | {"amount": amount} for amount in (float("nan"), True, -5, "50", None, 5000)),
        BET | {"marketId": "m99"},
        BET | {"type": "sell_yes"},
        {"type": "close_position", "positionId": "nothing", "amount": 100},
        {"type": "fly"},
        {},
    ],
)
def test_an_invalid_action_is_refused_and_changes_nothing(http, action):
    before, outcome = view(http), execute(http, action)
    assert not outcome["success"]
    assert outcome["error"]
    assert view(http) | {"recentNews": 0} == before | {"recentNews": 0}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/init", b"{", 400),
        ("/init", b'{"numNPCs": 1000000}', 400),
        ("/init", b'{"seed": "x"}', 400),
        ("/init", b"[" * 5000, 400),
        ("/init", b" " * 200_000, 413),
        ("/execute", b'{"npcId": "npc-000", "action": {"type": "\\ud800"}}', 400),
        ("/execute", b'{"npcId": "nobody", "action": {"type": "hold"}}', 404),
        ("/scenario/nobody", None, 404),
        ("/trajectories?limit=many", None, 400),
        ("/nowhere", None, 404),
    ],
    ids=range(10),
)
def test_a_wrong_request_gets_an_error_and_leaves_the_world(http, path, body, status):
    response = http.request("POST" if body else "GET", path, content=body)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert http.get("/health").json()["npcCount"] == 3


def test_after_a_reset_there_is_no_world(http):
    assert http.post("/reset").json() == {"status": "reset"}
    assert not http.get("/health").json()["initialized"]
    assert http.post("/tick").status_code == http.get(f"/scenario/{NPC}").status_code == 400


def test_the_world_goes_on_for_ever_and_carries_its_gains_over(http):
    execute(http, BET)
    events = [len(http.post("/tick").json()["events"]) for _ in range(3)]
    settled = view(http)
    assert events == [0, 0, 1]
    assert (settled["positions"], settled["ticksLeft"]) == ([], 3)
    assert settled["balance"] == pytest.approx(950) or settled["balance"] > 1000
    assert [http.post("/tick").json()["tickNumber"] for _ in range(60)][-1] == 63
    assert view(http)["balance"] == settled["balance"]
    assert execute(http, BET)["success"]


def test_an_npc_cannot_stake_what_it_lost_in_earlier_rounds():
    world = EndlessWorld("easy", 0, ["trader"])
    for _ in range(300):
        for side in ("yes", "no"):
            receipt = world.act(NPC, Decision("buy", "m1", 100.0, side))
        world.tick()
        assert world.observe(NPC).balance >= 0
    assert "more than your balance" in receipt.refusal


def test_a_tick_has_room_for_only_so_many_actions():
    world = EndlessWorld("medium", 0, ["trader"])
    receipts = [world.act(NPC, Decision("post", "Hi")) for _ in range(ACTIONS_PER_TICK + 1)]
    assert [bool(receipt.refusal) for receipt in receipts[-2:]] == [False, True]
    world.tick()
    assert world.act(NPC, Decision("post", "Hi")).refusal is None


def test_held_out_seeds_ask_questions_that_training_never_does():
    def questions(split):
        worlds = [EndlessWorld("easy", seed, ["trader"]) for seed in SEEDS[split][:40]]
        return {market.question for world in worlds for market in world.observe(NPC).predictions}

    assert questions("train").isdisjoint(questions("test"))


def test_records_can_be_paged_counted_and_streamed(http):
    execute(http, {"type": "hold"})
    with http.stream("GET", "/trajectories/stream") as stream:
        execute(http, BET, "npc-001")
        event = next(stream.iter_lines())
    first = http.get("/trajectories", params={"limit": 1}).json()
    rest = http.get("/trajectories", params={"since_id": first["lastId"]}).json()
    assert (first["count"], first["totalBuffered"]) == (1, 2)
    assert rest["trajectories"] == [json.loads(event.removeprefix("data: "))]
    assert rest["trajectories"][0]["action"] == BET
    assert rest["serverEpoch"] == http.get("/health").json()["serverEpoch"]
    stats = http.get("/trajectories/stats").json()
    assert stats["byAction"] == {"hold": 1, "buy_yes": 1}
    assert stats["byArchetype"] == {"degen": 1, "trader": 1}


def test_only_the_latest_records_are_kept():
    records = bridge_records.Records(lambda: False)
    for _ in range(bridge_records.KEPT + 5):
        records.add({})
    page = records.page("traj-1", 1)
    assert (page["lastId"], page["totalBuffered"]) == ("traj-6", bridge_records.KEPT)


def test_a_token_guards_every_route_but_health(monkeypatch):
    with own_server(token="s3cret") as url, httpx.Client(base_url=url, trust_env=False) as http:
        assert http.get("/health").status_code == 200
        for path in ("/npcs", "/scenarios", "/trajectories", "/trajectories/stream"):
            assert http.get(path).status_code == 401
        for path in ("/init", "/execute", "/tick", "/reset"):
            assert http.post(path, headers={"Authorization": "Bearer other"}).status_code == 401
        monkeypatch.setenv("SIMULATION_BRIDGE_TOKEN", "s3cret")
        assert len(asyncio.run(BridgeClient(url).start(2, 0))) == 2


def test_our_client_notices_another_seed_in_a_like_world(url, http):
    client = BridgeClient(url)
    asyncio.run(client.start(2, 0))
    http.post("/init", json={"numNPCs": 2, "seed": 1})
    with pytest.raises(ServiceError, match="second client"):
        asyncio.run(client.verify())
