"""Serve clients that share a system prompt: `ratoon serve`, llama.cpp's server, and `transformers`.

uv run --extra gguf benchmarks/serving.py [--quick] [--adapter FOLDER] [--only ratoon]

All three get the same questions, weights, precision and threads, and take the likeliest token, so
they write the same answers but for rounding. Each client asks again as soon as it has its answer.
The servers are timed warm, after a round that lets them cache the system prompt. Ratoon keeps an
adapter apart and captures each call, as it does by default. The others get the adapter merged.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import openai
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from serving_workload import Question, questions
from transformers import AutoModelForCausalLM, AutoTokenizer

import ratoon
from ratoon.backends.torch import hardware

SLOT_TOKENS = 1024
"""The context of each of llama.cpp's slots."""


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
def with_llama_cpp(args: argparse.Namespace, folder: Path) -> Iterator[Ask]:
    weights = args.adapter or args.model
    if not Path(weights).is_dir():
        weights = snapshot_download(weights, allow_patterns=["*.json", "*.safetensors"])
    gguf = ratoon.export_adapter(
        weights, format="gguf", output=folder / "gguf", dtype=args.precision
    )
    command = ["llama-server", "--model", gguf.output / "model.gguf", "--gpu-layers", 0]
    command += ["--threads", torch.get_num_threads(), "--parallel", args.clients]
    with server([*command, "--ctx-size", args.clients * SLOT_TOKENS], folder) as ask:
        yield ask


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


SYSTEMS = {"transformers": with_transformers, "ratoon": with_ratoon, "llama.cpp": with_llama_cpp}


@contextmanager
def server(command: Sequence[object], folder: Path) -> Iterator[Ask]:
    """Run a server on a free port of loopback, and ask it through the `openai` client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=os.environ.get("RATOON_API_KEY", "none"),
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    log = folder / "server.log"
    with client, log.open("w") as out, subprocess.Popen(arguments, stdout=out, stderr=out) as job:
        try:
            while not is_ready(client):
                if job.poll() is not None:
                    sys.exit(f"{arguments[0]} has stopped:\n{log.read_text()}")
                time.sleep(0.2)
            yield partial(stream, client)
        finally:
            job.terminate()


def is_ready(client: openai.OpenAI) -> bool:
    with suppress(openai.APIConnectionError, openai.InternalServerError):
        messages = [{"role": "user", "content": "Hello"}]
        return bool(
            client.chat.completions.create(model="default", messages=messages, max_tokens=1)
        )
    return False


def stream(client: openai.OpenAI, question: Question) -> Answer:
    *chunks, last = client.chat.completions.create(
        model="default",
        messages=question.messages,
        max_tokens=question.max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return Answer(text, last.usage.prompt_tokens, last.usage.completion_tokens)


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
        "tokens_per_second": tokens / seconds,
        "median_answer_seconds": median(waits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", help="a PEFT folder for the model")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="default: the CPU's")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--only", choices=SYSTEMS, action="append", help="may be repeated")
    parser.add_argument("--quick", action="store_true", help="a few short answers, as a check")
    args = parser.parse_args()
    args.precision = args.precision or hardware.detect("cpu").precision
    if args.quick:
        args.clients, args.requests, args.max_tokens = 2, 3, 8
    systems = {name: SYSTEMS[name] for name in SYSTEMS if name in (args.only or SYSTEMS)}
    if "llama.cpp" in systems and not shutil.which("llama-server"):
        parser.error("llama-server is not on the PATH. Install llama.cpp, or choose with --only.")

    asked = questions(args.requests, 0, args.max_tokens)
    first = None
    for name, system in systems.items():
        warm_up = questions(1 if name == "transformers" else args.clients, 1, 4)
        with TemporaryDirectory() as folder, system(args, Path(folder)) as ask:
            _, cold = play(ask, warm_up, args.clients)
            answers, figures = play(ask, asked, args.clients)
        texts = [answer.text.strip() for answer in answers]
        first = first or (texts, figures["tokens_per_second"])
        figures |= {
            "times_the_first": figures["tokens_per_second"] / first[1],
            "same_answers_as_the_first": sum(map(str.__eq__, texts, first[0])),
            "requests": len(asked),
            "warm_up_seconds": cold["seconds"],
            "threads": torch.get_num_threads(),
        }
        rounded = {key: round(value, 2) for key, value in figures.items()}
        print(json.dumps({"system": name, "precision": args.precision} | rounded), flush=True)


if __name__ == "__main__":
    main()
