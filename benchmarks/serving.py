"""Serve clients that share a system prompt: `ratoon serve`, llama.cpp's server, and `transformers`.

uv run --extra gguf benchmarks/serving.py [--quick] [--adapter FOLDER] [--only ratoon]

All three get the same questions and threads, and take the likeliest token. Each client asks again
as soon as it has its answer. The servers are timed warm, after a round that lets them cache the
system prompt. Ratoon keeps an adapter apart and captures each call, as it does by default. The
others get the adapter merged, and llama.cpp gets its weights in Q8_0.

Build llama.cpp for the machine, with `cmake -DGGML_NATIVE=ON`. The build from conda-forge uses no
AVX, and is several times slower. `--only steps` times the own work of `serve` for a decoding step.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from serving_steps import own_work
from serving_workload import Question, questions
from transformers import AutoModelForCausalLM, AutoTokenizer

import ratoon
from ratoon.backends.torch import hardware

SLOT_TOKENS = 512
"""The context of each of llama.cpp's slots."""
LLAMA_FLAGS = "--flash-attn on --no-kv-unified --cache-ram 0"
"""The quickest of the settings that were tried on two Zen 5 cores."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    tokens: int


Ask = Callable[[Question], Answer]


@contextmanager
def with_ratoon(args: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    command = [sys.executable, "-m", "ratoon", "serve", "--model", args.model, "--backend", "cpu"]
    command += ["--precision", args.precision, "--database-url", f"sqlite:///{folder}/store.sqlite"]
    with server(command + (["--adapter", args.adapter] if args.adapter else []), folder) as ask:
        yield ask


@contextmanager
def with_llama_cpp(flags: str, args: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    command = ["llama-server", "--model", args.gguf, "--gpu-layers", 0]
    command += ["--threads", torch.get_num_threads(), "--parallel", args.clients]
    command += ["--ctx-size", args.clients * SLOT_TOKENS, *shlex.split(flags)]
    with server(command, folder) as ask:
        yield ask


def quantise(args: argparse.Namespace, folder: Path) -> Path:
    weights = args.adapter or args.model
    if not Path(weights).is_dir():
        weights = snapshot_download(weights, allow_patterns=["*.json", "*.safetensors"])
    exported = ratoon.export_adapter(weights, format="gguf", output=folder / "gguf").output
    command = ["llama-quantize", exported / "model.gguf", folder / "q8_0.gguf", "Q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "q8_0.gguf"


@contextmanager
def with_transformers(args: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    """Stock `generate`, for one request at a time."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def load() -> torch.nn.Module:
        base = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.precision)
        return (
            PeftModel.from_pretrained(base, args.adapter).merge_and_unload()
            if args.adapter
            else base
        )

    def generate(question: Question) -> Answer:
        inputs = tokenizer.apply_chat_template(
            question.messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        with torch.inference_mode():
            output = model.generate(**inputs, max_new_tokens=question.max_tokens, do_sample=False)
        tokens = output[0, length:]
        return Answer(tokenizer.decode(tokens, skip_special_tokens=True), length, len(tokens))

    with ThreadPoolExecutor(1) as worker:
        model = worker.submit(load).result()
        yield lambda question: worker.submit(generate, question).result()


@contextmanager
def server(command: Sequence[object], folder: Path) -> Iterator[Ask]:
    """Run a server on a free port of loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    log = folder / "server.log"
    with log.open("w") as out, subprocess.Popen(arguments, stdout=out, stderr=out) as job:
        try:
            while not is_ready(port):
                if job.poll() is not None:
                    sys.exit(f"{arguments[0]} has stopped:\n{log.read_text()}")
                time.sleep(0.2)
            yield partial(stream, port)
        finally:
            job.terminate()


def is_ready(port: int) -> bool:
    with suppress(ConnectionError, HTTPException):
        return bool(stream(port, Question("Hello", 1)))
    return False


def stream(port: int, question: Question) -> Answer:
    """A bare client, since the `openai` package would take a share of the servers' cores."""
    body = {"messages": question.messages, "max_tokens": question.max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    key = os.environ.get("RATOON_API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        events = response.read().splitlines()
    if response.status != 200:
        raise HTTPException(response.status, events)
    *chunks, last = (json.loads(event[6:]) for event in events if event.startswith(b"data: {"))
    deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
    text = "".join(delta.get("content") or "" for delta in deltas)
    return Answer(text, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"])


def play(
    ask: Ask, asked: Sequence[Question], clients: int
) -> tuple[list[Answer], dict[str, float]]:
    def timed(question: Question) -> tuple[Answer, float]:
        start = time.perf_counter()
        return ask(question), time.perf_counter() - start

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers, waits = zip(*threads.map(timed, asked), strict=True)
    seconds, tokens = time.perf_counter() - start, sum(answer.tokens for answer in answers)
    return list(answers), {
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "answer_tokens": tokens,
        "seconds": seconds,
        "requests_per_second": len(answers) / seconds,
        "tokens_per_second": tokens / seconds,
        "median_answer_seconds": median(waits),
    }


def report(names: dict[str, object], figures: dict[str, float]) -> None:
    print(json.dumps(names | {key: round(value, 2) for key, value in figures.items()}), flush=True)


def time_steps(args: argparse.Namespace) -> None:
    """Without a pause the steps follow at once, as they would on the quickest GPU."""
    for answers, pause in [(9, 0)] if args.quick else product([64, 256], [0, 0.02]):
        with TemporaryDirectory() as folder:
            timed = own_work(args.model, answers, 4 if args.quick else 60, pause, Path(folder))
        for steps, figures in timed.items():
            report({"steps": steps, "pause_seconds": pause}, figures)


def race(args: argparse.Namespace) -> None:
    systems = [
        ("transformers", args.precision, with_transformers),
        ("ratoon", args.precision, with_ratoon),
        *(("llama.cpp", f"Q8_0 {flags}", partial(with_llama_cpp, flags)) for flags in args.llama),
    ]
    asked, first = questions(args.requests, 0, args.max_tokens), None
    for name, settings, system in (each for each in systems if each[0] in args.only):
        warm_up = questions(1 if name == "transformers" else args.clients, 1, 4)
        with TemporaryDirectory() as folder, system(args, Path(folder)) as ask:
            _, cold = play(ask, warm_up, args.clients)
            answers, figures = play(ask, asked, args.clients)
        texts = [answer.text.strip() for answer in answers]
        first = first or (texts, figures["requests_per_second"])
        figures |= {
            "times_the_first": figures["requests_per_second"] / first[1],
            "same_answers_as_the_first": sum(map(str.__eq__, texts, first[0])),
            "requests": len(asked),
            "warm_up_seconds": cold["seconds"],
            "threads": torch.get_num_threads(),
        }
        report({"system": name, "settings": settings}, figures)


def main() -> None:
    parts = ["transformers", "ratoon", "llama.cpp", "steps"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", help="a PEFT folder for the model")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="default: the CPU's")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    parser.add_argument("--llama", action="append", help="flags for llama-server; may be repeated")
    parser.add_argument("--gguf", type=Path, help="the model in Q8_0, if it has been made already")
    parser.add_argument("--quick", action="store_true", help="a few short answers, as a check")
    args = parser.parse_args()
    args.precision = args.precision or hardware.detect("cpu").precision
    args.only, args.llama = args.only or parts, args.llama or [LLAMA_FLAGS]
    if args.quick:
        args.clients, args.requests, args.max_tokens = 2, 3, 8
    with TemporaryDirectory() as folder:
        if "llama.cpp" in args.only:
            if not shutil.which("llama-server"):
                parser.error("llama-server is not on the PATH. Build it, or choose with --only.")
            args.gguf = args.gguf or quantise(args, Path(folder))
        race(args)
    if "steps" in args.only:
        time_steps(args)


if __name__ == "__main__":
    main()
