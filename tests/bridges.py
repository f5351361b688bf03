"""Bridges on loopback: our own, and stand-ins for Babylon's two, with their faults."""

import json
import random
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uvicorn

from ratoon.integrations.babylon.server import bridge_app
from ratoon.web.server import listen


class Earlier:
    """S1. Its tick only counts, unless a test sets ``drift``, which each holding gains in one."""

    text_key, token = "title", None

    def __init__(self, drift=0.0):
        self.drift = drift
        self.requests = []
        self.faults = {}
        """By path: a function of the request's handler, which may answer in the server's place."""
        self.stopping = threading.Event()
        self.restart()

    def restart(self):
        self.epoch, self.npcs, self.ticks = uuid.uuid4().hex, {}, 0

    def sent(self, path):
        return [body for route, body in self.requests if route == path]

    def answer(self, path, body):
        if path == "/health":
            return 200, {"initialized": bool(self.npcs), "npcCount": len(self.npcs)} | self.health()
        if path == "/init":
            return 200, self.init(body)
        if path == "/execute":
            return self.execute(body["npcId"], body["action"])
        if not self.npcs:
            return 400, {"error": "Not initialized"}
        if path == "/tick":
            self.ticks += 1
            for position in (p for npc in self.npcs.values() for p in npc["positions"]):
                sign = 1 if position["side"] in ("yes", "long") else -1
                position["unrealizedPnL"] += sign * self.drift * position["size"]
            return 200, {"tickNumber": self.ticks, "events": [], "marketChanges": []}
        if (npc := path.removeprefix("/scenario/")) in self.npcs:
            return 200, self.scenario(npc)
        return 404, {"error": "Unknown route"}

    def health(self):
        return {"status": "healthy", "tickCount": self.ticks}

    def roles(self, asked, count):
        return [(asked or ["trader", "degen"])[n % len(asked or "td")] for n in range(count)]

    def init(self, body):
        roles = self.roles(body.get("archetypes"), body.get("numNPCs", 20))
        archetypes = {f"npc-{n:03}": role for n, role in enumerate(roles)}
        self.ticks = 0
        self.npcs = {
            npc: {"archetype": role, "balance": 10_000, "positions": []}
            for npc, role in archetypes.items()
        }
        return {"status": "initialized", "npcIds": list(archetypes), "archetypes": archetypes}

    def messages(self):
        return [{"from": "Ann", "content": "Buy now"}]

    def scenario(self, npc):
        perp = {"ticker": "BTC", "currentPrice": 45e3, "changePercent24h": -2.5, "volume24h": 1e6}
        market = {"id": "q1", self.text_key: "Rain?", "yesPrice": 62, "noPrice": 38}
        return self.npcs[npc] | {
            "npcId": npc,
            "marketState": {"perpMarkets": [perp], "predictionMarkets": [market]},
            "recentNews": [
                {"content": "Clouds", "source": "Sky", "timestamp": "2026-01-01T00:00Z"}
            ],
            "socialContext": {
                "relationships": [{"actorId": "npc-009", "actorName": "Ann", "sentiment": 0.2}],
                "groupChats": ["lounge"],
                "recentMessages": self.messages(),
            },
        }

    def execute(self, name, action):
        if not self.npcs:
            return 200, self.outcome({"balance": 0}, "Simulation not initialized")
        npc, (verb, _, side) = self.npcs[name], action["type"].partition("_")
        if verb in ("buy", "open"):
            if action["amount"] > npc["balance"]:
                return 200, self.outcome(npc, "Insufficient balance")
            npc["balance"] -= action["amount"]
            key, kind = ("marketId", "prediction") if verb == "buy" else ("ticker", "perp")
            npc["positions"].append(
                {"id": f"pos-{len(npc['positions'])}", "marketType": kind, key: action[key]}
                | {"side": side, "size": action["amount"], "unrealizedPnL": 0}
            )
        for position in list(npc["positions"]):
            if position["id"] == action.get("positionId"):
                npc["positions"].remove(position)
                npc["balance"] += position["size"] + position["unrealizedPnL"]
        return 200, self.outcome(npc)

    def outcome(self, npc, error=None):
        return {
            "success": error is None,
            "pnl": random.uniform(-500, 500),
            "newBalance": npc["balance"],
            "newPositions": [],
            "socialImpact": {},
            "events": [],
        } | ({"error": error} if error else {})


class Later(Earlier):
    """S2. It lists no positions, takes any market's name, and pays for closing anything."""

    text_key = "question"

    def health(self):
        return {"status": "ok", "tickNumber": self.ticks, "serverEpoch": self.epoch}

    def roles(self, asked, count):
        return [*(asked or []), *["whale"] * count][:count]

    def init(self, body):
        return super().init(body) | {"seed": body.get("seed", 1_767_000_000_000)}

    def messages(self):
        return ["[DM from Ann]: Buy now"]

    def execute(self, name, action):
        if not (npc := self.npcs.get(name)):
            return 404, {"error": f"NPC {name} not found"}
        amount = action.get("amount") or 100
        if action["type"].startswith("close"):
            npc["balance"] += amount
        elif amount > npc["balance"]:
            return 200, self.outcome(npc, "Insufficient balance")
        else:
            npc["balance"] -= amount
        return 200, self.outcome(npc)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        bridge, length = self.server.bridge, int(self.headers.get("Content-Length", 0))
        self.body = json.loads(self.rfile.read(length)) if length else None
        bridge.requests.append((self.path, self.body))
        offered = self.headers.get("Authorization")
        with suppress(ConnectionError):
            if bridge.token and self.path != "/health" and offered != f"Bearer {bridge.token}":
                self.send(401, {"error": f"Unauthorized: {offered}"})
            else:
                bridge.faults.get(self.path, Handler.behave)(self)

    do_POST = do_GET  # noqa: N815

    def work(self):
        return self.server.bridge.answer(self.path, self.body)

    def behave(self):
        self.send(*self.work())

    def hang(self):
        self.server.bridge.stopping.wait()

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server(bridge, port=0):
    """Yields the URL of an `Earlier` or a `Later`."""
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.bridge = bridge
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            bridge.stopping.set()
            server.shutdown()


@contextmanager
def own_server(difficulty="easy", token=""):
    """Yields the URL of what `ratoon bridge` serves."""
    config = uvicorn.Config(
        bridge_app(difficulty, token), log_level="error", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
