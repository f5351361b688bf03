"""What `serve` itself spends on a decoding step, when the model's pass is replaced by a pause.

A real server streams to real sockets. Each answer has its own prompt of 500 tokens and two stop
strings, and takes the likeliest token, or draws with or without top-p. One request comes at each
step until all are under way. Steady steps follow, and then steps at each of which one answer ends
and one begins. The times are CPU time on one thread of torch's, in milliseconds a step.
"""

import gc
import json
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

import ratoon
from ratoon.backends.torch import drawing, live, prefix_cache
from ratoon.serve.scheduler import Scheduler, Ticket

PROMPT_TOKENS = 500
SETTLING_STEPS = 5
SAMPLINGS = [{"temperature": 0}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9}]


class Stub:
    """Stands for the model, sends the requests, and reads the clocks at each step."""

    def __init__(self, model: str, url: str, answers: int, steps: int, pause: float) -> None:
        self.done = threading.Event()
        self.readings: list[Counter[str]] = []
        self.sockets = ExitStack()
        self._spent: Counter[str] = Counter()
        self._pause, self._queued = pause, threading.Semaphore(0)
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._answers, self._lifetime = answers, answers + steps + 2 * SETTLING_STEPS
        self._last_step = self._lifetime + SETTLING_STEPS + steps
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(model)
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = [text for text in texts if text[:1] == " " and text[1:].isalpha()]
        frame = tokenizer.apply_chat_template(_asking(""), add_generation_prompt=True)
        self._length = PROMPT_TOKENS - len(frame["input_ids"])
        # Zipf's law, over the tokens in a random order. No answer stops early.
        ranks = torch.rand(2 * answers, len(tokenizer), generator=torch.manual_seed(0)).argsort()
        self._logits = (-1.5 * ranks.log1p()).bfloat16()
        self._logits[:, [*tokenizer.added_tokens_decoder]] = -torch.inf

    def ask(self, number: int) -> None:
        text = "".join(random.Random(number).choices(self._words, k=self._length))
        body = {"messages": _asking(text), "max_tokens": self._lifetime, "stream": True}
        content = json.dumps(body | {"stop": ["\nUser:", "</answer>"]} | SAMPLINGS[number % 3])
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        client = self.sockets.enter_context(socket.create_connection(self._address))
        client.sendall((head + content).encode())
        self._queued.acquire(timeout=10)

    def submitting(self, submit: Callable[..., Ticket]) -> Callable[..., Ticket]:
        def noted(*arguments: object) -> Ticket:
            ticket = submit(*arguments)
            self._queued.release()
            return ticket

        return noted

    def hidden_states(self, model: PreTrainedModel, tokens: Tensor, *_: object) -> Tensor:
        with self._clocked("model"):
            step = len(self.readings) + 1
            if step < self._answers or self._lifetime <= step <= self._last_step:
                self.ask(step)
            elif step > self._last_step:
                self.done.set()
            time.sleep(self._pause)
            return torch.zeros(len(tokens), model.config.hidden_size, dtype=model.dtype)

    def head(self, hidden: Tensor) -> Tensor:
        self._spent["answers"] += len(hidden)
        return self._logits[: len(hidden)]

    def draw(self, logits: Tensor, *rest: Sequence) -> tuple[list[int], list[float]]:
        """Drawing from a single block counts as own work, and the real draw is told apart."""
        drawing.draw(logits[:, : drawing.BLOCK], *rest)
        with self._clocked("vocabulary"):
            return drawing.draw(logits, *rest)

    def stepping(self, step: Callable[[object], None]) -> Callable[[object], None]:
        def clocked(sampler: object) -> None:
            with self._clocked("step"):
                step(sampler)
            if self._spent["answers"] > (self.readings[-1]["answers"] if self.readings else 0):
                self.readings.append(self._spent + Counter(process=time.process_time()))

        return clocked

    def figures(self, first: int, steps: int) -> dict[str, float]:
        spent = self.readings[first + steps] - self.readings[first]
        apart, scale = spent["model"] + spent["vocabulary"], 1000 / steps
        return {
            "answers": spent["answers"] / steps,
            "own_ms": scale * (spent["process"] - apart),
            "of_which_sampler_ms": scale * (spent["step"] - apart),
            "vocabulary_ms": scale * spent["vocabulary"],
        }

    @contextmanager
    def _clocked(self, name: str) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._spent[name] += time.thread_time() - start


def own_work(
    model: str, answers: int, steps: int, pause: float, folder: Path
) -> dict[str, dict[str, float]]:
    """The figures of steady steps, and of those at which answers come and go."""
    url: Future[str] = Future()
    until, threads = threading.Event(), torch.get_num_threads()
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        stack.callback(until.set)
        torch.set_num_threads(1)  # since idle threads spin, which would count as work
        pool.submit(
            ratoon.serve_model,
            model=model,
            backend="cpu",
            port=0,
            max_queue=2 * answers,
            cache_tokens=answers * (PROMPT_TOKENS + answers + steps + 2 * SETTLING_STEPS),
            database_url=f"sqlite:///{folder}/store.sqlite",
            listening=url.set_result,
            until=until,
        ).add_done_callback(lambda ended: url.done() or url.set_exception(ended.exception()))
        stub = Stub(model, url.result(), answers, steps, pause)
        for owner, name, stand_in in [
            (prefix_cache, "hidden_states", stub.hidden_states),
            (PreTrainedModel, "get_output_embeddings", lambda _: stub.head),
            (live, "draw", stub.draw),
            (Scheduler, "submit", stub.submitting(Scheduler.submit)),
            (live.TorchLiveSampler, "step", stub.stepping(live.TorchLiveSampler.step)),
        ]:
            stack.enter_context(patch.object(owner, name, stand_in))
        with stub.sockets:
            gc.collect()  # what loading left behind
            stub.ask(0)
            if not stub.done.wait(120):
                raise TimeoutError("The server did not take its steps.")
    return {
        "steady": stub.figures(answers + SETTLING_STEPS, steps),
        "one ends, one begins": stub.figures(answers + steps + 3 * SETTLING_STEPS - 1, steps),
    }


def _asking(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
