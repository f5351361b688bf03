import asyncio
import socket
import threading
from contextlib import ExitStack
from itertools import count

import pytest

from ratoon.core.actions import Decision
from ratoon.core.errors import ConfigError, ServiceError
from ratoon.core.observations import Holding, PerpQuote, PredictionQuote
from ratoon.services import BridgeClient, json_server
from tests.bridges import Earlier, Handler, Later, mock_server

NPC = "npc-000"
VIEW = f"/scenario/{NPC}"
BET = Decision("buy", "q1", 50.0, "yes")
TOKEN = "s3cret-t0ken"

run = asyncio.run


@pytest.fixture(autouse=True)
def no_token_or_pause(monkeypatch):
    monkeypatch.delenv("SIMULATION_BRIDGE_TOKEN", raising=False)
    monkeypatch.setattr(json_server, "PAUSE_SECONDS", 0.01)


@pytest.fixture(params=[Earlier, Later])
def server(request):
    bridge = request.param()
    with mock_server(bridge) as bridge.url:
        yield bridge


earlier_only = pytest.mark.parametrize("server", [Earlier], indirect=True)
later_only = pytest.mark.parametrize("server", [Later], indirect=True)


def started(server, **options):
    client = BridgeClient(server.url, **options)
    run(client.start(2, seed=1))
    return client


def change(server, path, **fields):
    server.faults[path] = lambda handler: handler.send(200, handler.work()[1] | fields)


def test_a_view_comes_in_ratoons_units(server):
    seen = run(started(server).observe(NPC))
    assert seen.balance == 10_000
    assert seen.predictions == (PredictionQuote("q1", "Rain?", 0.62),)
    assert seen.perps == (PerpQuote("BTC", 45_000, -0.025, 1e6),)
    assert [news.text for news in seen.news] == ["Clouds"]
    assert seen.messages[0].text.endswith("Buy now")
    assert (seen.contacts, seen.groups) == (("npc-009",), ("lounge",))


@earlier_only
@pytest.mark.parametrize(("yes", "no", "price"), [(0.62, 0.38, 0.62), (0.5, 99.5, 0.005)])
def test_a_pair_of_prices_tells_its_own_scale(server, yes, no, price):
    market = {"id": 7, "title": "Rain?", "yesPrice": yes, "noPrice": no}
    change(server, VIEW, marketState={"perpMarkets": [], "predictionMarkets": [market]})
    assert run(started(server).observe(NPC)).predictions == (PredictionQuote("7", "Rain?", price),)


def test_a_world_has_the_npcs_archetypes_and_seed_asked_for(server):
    cast = run(BridgeClient(server.url).start(5, seed=0, archetypes=["trader", "degen"]))
    assert list(cast.values()) == ["trader", "degen", "trader", "degen", "trader"]
    assert server.sent("/init") == [{"numNPCs": 5, "seed": 0, "archetypes": list(cast.values())}]


@later_only
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"npcIds": ["a", "a"]}, "made 1 NPCs when asked for 2"),
        ({"seed": 99}, "did not keep"),
        ({"archetypes": {}}, "did not keep"),
    ],
)
def test_another_world_than_the_one_asked_for_is_an_error(server, fields, message):
    change(server, "/init", **fields)
    with pytest.raises(ServiceError, match=message):
        run(BridgeClient(server.url).start(2, 0, ["trader"]))


@earlier_only
def test_orders_are_in_money_and_closing_names_the_position(server):
    client = started(server)
    for decision in (Decision("open_perp", "BTC", 200.0, "short", 1.0), BET):
        assert run(client.act(NPC, decision)).refusal is None
    assert run(client.observe(NPC)).holdings[0] == Holding("pos-0", "BTC", "short", 200, 0)
    run(client.act(NPC, Decision("close_perp", "BTC", 200.0)))
    receipt = run(client.act(NPC, Decision("close_position", "q1")))
    assert [body["action"] for body in server.sent("/execute")] == [
        {"type": "open_short", "ticker": "BTC", "amount": 200, "side": "short"},
        {"type": "buy_yes", "marketId": "q1", "amount": 50, "side": "yes"},
        {"type": "close_position", "ticker": "BTC", "positionId": "pos-0", "amount": 200},
        {"type": "sell_yes", "marketId": "q1", "positionId": "pos-1", "amount": 50},
    ]
    assert receipt.details == {"balance": 10_000}


@later_only
@pytest.mark.parametrize(
    ("decision", "reason"),
    [
        (Decision("buy", "q9", 50.0, "yes"), "no market 'q9'"),
        (Decision("buy", "q1", float("nan"), "yes"), "above 0"),
        (Decision("buy", "q1", True, "yes"), "above 0"),
        (Decision("buy", "q1", -5.0, "yes"), "above 0"),
        (Decision("buy", "q1", 1e6, "yes"), "more than your balance"),
        (Decision("sell", "q1", 5.0, "yes"), "hold no position"),
        (Decision("close_position", "BTC"), "hold no position"),
        (Decision("open_perp", "BTC", 5.0, "long", 5.0), "leverage"),
        (Decision("post", "Hello"), "no action 'post'"),
        (Decision("send_dm", "npc-001", content="x" * 501), "content"),
    ],
)
def test_what_a_server_would_wrongly_accept_is_refused_unsent(server, decision, reason):
    assert reason in run(started(server).act(NPC, decision)).refusal
    assert not server.sent("/execute")


def test_the_servers_refusal_reaches_the_agent(server):
    change(server, "/execute", success=False, error="Market closed")
    assert run(started(server).act(NPC, BET)).refusal == "Market closed"


@later_only
def test_the_token_is_sent_and_never_repeated(server, monkeypatch):
    server.token = TOKEN
    monkeypatch.setenv("SIMULATION_BRIDGE_TOKEN", f" {TOKEN}\n")
    client = started(server)
    server.token = "another"
    with pytest.raises(ServiceError, match=r"401.*Check SIMULATION_BRIDGE_TOKEN") as error:
        run(client.tick())
    assert "Bearer ***" in str(error.value)


@later_only
def test_the_token_of_the_bridge_in_the_environment_goes_to_no_other(server, monkeypatch):
    server.token = TOKEN
    monkeypatch.setenv("SIMULATION_BRIDGE_TOKEN", TOKEN)
    monkeypatch.setenv("SIMULATION_BRIDGE_URL", server.url)
    started(server)
    monkeypatch.setenv("SIMULATION_BRIDGE_URL", "http://127.0.0.1:9")
    with pytest.raises(
        ServiceError, match=r"401.*goes only to the server in SIMULATION_BRIDGE_URL"
    ):
        started(server)


@pytest.mark.parametrize(
    "url", ["", "localhost:3001", "ftp://127.0.0.1", "http://a:hush@127.0.0.1", "http://[::1/?hush"]
)
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="must be like") as error:
        BridgeClient(url)
    assert "hush" not in str(error.value)


def test_a_token_that_no_header_can_hold_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("SIMULATION_BRIDGE_TOKEN", "hush\nhush")
    with pytest.raises(ConfigError, match="printable") as error:
        BridgeClient("http://127.0.0.1")
    assert "hush" not in str(error.value)


@earlier_only
@pytest.mark.parametrize("path", ["/execute", "/tick"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Handler.work, "broke off"),
        (Handler.hang, "did not answer"),
        (lambda handler: handler.send(503, {"error": "Busy"}), "503.*Busy"),
    ],
)
def test_what_may_have_arrived_is_not_sent_again(server, path, fault, message):
    client = started(server, timeout=0.5)
    server.faults[path] = fault
    with pytest.raises(ServiceError, match=message):
        run(client.tick() if path == "/tick" else client.act(NPC, BET))
    assert len(server.sent(path)) == 1


@earlier_only
def test_a_reading_is_tried_three_times(server):
    client, tries = started(server), count(1)
    server.faults[VIEW] = lambda handler: next(tries) == 3 and handler.behave()
    assert run(client.observe(NPC)).balance == 10_000
    with pytest.raises(ServiceError, match="broke off"):
        run(client.observe(NPC))
    assert len(server.sent(VIEW)) == 6


def test_a_tick_that_found_no_server_is_sent_again(monkeypatch):
    monkeypatch.setattr(json_server, "PAUSE_SECONDS", 0.5)
    bridge = Earlier()
    with mock_server(bridge) as bridge.url:
        client = started(bridge)
    with ExitStack() as stack:
        again = mock_server(bridge, int(bridge.url.rpartition(":")[2]))
        threading.Timer(0.2, stack.enter_context, [again]).start()
        run(client.tick())
    assert bridge.ticks == 1


def test_a_server_that_is_down_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ServiceError, match=f"The bridge at {url} cannot be reached"):
            run(BridgeClient(url).verify())


@earlier_only
@pytest.mark.parametrize(
    ("chunk", "pause", "message"),
    [(b" ", 0.01, "within 1 s"), (b" " * 2**20, 0, "4,000,000")],
    ids=["slow", "large"],
)
def test_an_endless_answer_is_cut_short(server, chunk, pause, message):
    def endless(handler):
        handler.send(200, b"")
        while not server.stopping.wait(pause):
            handler.wfile.write(chunk)

    server.faults[VIEW] = endless
    with pytest.raises(ServiceError, match=message):
        run(started(server, timeout=1).observe(NPC))


@earlier_only
@pytest.mark.parametrize("body", [b"<html>", b"", b"\xff", b"[" * 5000, [], {}], ids=range(6))
def test_a_body_that_is_no_view_is_an_error(server, body):
    server.faults[VIEW] = lambda handler: handler.send(200, body)
    with pytest.raises(ServiceError, match=f"answered GET {VIEW} with nonsense"):
        run(started(server).observe(NPC))


@earlier_only
@pytest.mark.parametrize("balance", [float("nan"), None, "10", True, 1e300])
def test_a_balance_that_is_no_sum_is_an_error(server, balance):
    change(server, VIEW, balance=balance)
    with pytest.raises(ServiceError, match="nonsense: 'balance"):
        run(started(server).observe(NPC))


@pytest.mark.parametrize(
    "use",
    [
        lambda client: client.observe(NPC),
        lambda client: client.tick(),
        lambda client: client.verify(),
        lambda client: client.start(2, 1),
    ],
)
def test_a_restart_is_noticed_and_a_new_world_can_follow(server, use):
    client = started(server)
    server.restart()
    with pytest.raises(ServiceError, match="has restarted"):
        run(use(client))
    assert len(run(client.start(3, 1))) == 3


def test_a_restart_just_before_an_order_is_not_taken_for_a_refusal(server):
    server.faults["/execute"] = lambda handler: (server.restart(), handler.behave())
    with pytest.raises(ServiceError, match="has restarted"):
        run(started(server).act(NPC, BET))


@later_only
def test_a_restart_is_noticed_though_another_client_has_made_a_like_world(server):
    client = started(server)
    server.restart()
    started(server)
    with pytest.raises(ServiceError, match="has restarted"):
        run(client.verify())


def test_a_second_client_is_noticed(server):
    client = started(server)
    server.ticks += 1
    with pytest.raises(ServiceError, match="second client"):
        run(client.tick())
