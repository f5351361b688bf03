"""Scripted judges, in this process or behind an endpoint on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ratoon.core.trajectories import Action, Call, Step, Trajectory


def episode(pnl, text="I wait.", steps=1, **fields):
    call = Call(messages=({"role": "user", "content": "Your move?"},), response=text)
    ticks = tuple(Step(number=n, calls=(call,), action=Action(type="wait")) for n in range(steps))
    names = {"id": f"t{pnl}", "agent_id": f"agent{pnl}", "window_id": "w"}
    return Trajectory(**names | fields, steps=ticks, final_pnl=pnl)


def candidates(messages):
    """What a request shows, by id and in its order."""
    found = (re.fullmatch(r"Candidate (\w+): (.*)", s) for s in messages[1]["content"].splitlines())
    return {match[1]: json.loads(match[2]) for match in found if match}


def by_loss(messages):
    """Prefers low P&L, as no other reward does, and long answers."""

    def score(shown):
        return len(shown) if isinstance(shown, str) else round(50 - shown.get("final_pnl", 0))

    return {name: score(shown) % 101 for name, shown in candidates(messages).items()}


class Scripted:
    """A `ChatModel` that answers as a function of the messages does, and keeps the requests."""

    def __init__(self, answer=by_loss):
        self.answer = answer
        self.requests = []

    async def __call__(self, messages, schema):
        self.requests.append(messages)
        reply = self.answer(messages)
        return reply if isinstance(reply, str) else json.dumps(reply)


class Memory(dict):
    put = dict.__setitem__


def completion(request):
    return 200, {"choices": [{"message": {"content": json.dumps(by_loss(request["messages"]))}}]}


def applying(rule):
    """An ``answer`` for `endpoint` that gives each candidate ``rule(request, shown, place)``."""

    def answer(request):
        shown = enumerate(candidates(request["messages"]).items())
        scores = {name: rule(request, candidate, place) for place, (name, candidate) in shown}
        return 200, {"choices": [{"message": {"content": json.dumps(scores)}}]}

    return answer


def by_rubric(request, calls, place):
    """The share of the model's replies that is of the characters which end the rubric, as a-z."""
    wanted = request["messages"][0]["content"].split()[-1]
    said = calls if isinstance(calls, str) else "".join(call["response"] for call in calls)
    return round(100 * len(re.findall(f"[{wanted}]", said)) / max(len(said), 1))


@contextmanager
def endpoint(answer=completion, models=()):
    """Yields a URL and the requests that it got. ``answer`` gives a status, a body and headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            sent = {"authorization": self.headers["Authorization"], "headers": str(self.headers)}
            requests.append(request | sent)
            self.reply(*answer(request | sent))

        def do_GET(self):
            self.reply(200, {"data": list(models)})

        def reply(self, status, body, headers=None):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            for header in (headers or {"Retry-After-Ms": "1"}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
