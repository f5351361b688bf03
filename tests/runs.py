"""Writing a run's input, and reading what it leaves behind."""

import json
from pathlib import Path

from safetensors.numpy import load_file

USER_CODE = Path(__file__).with_name("user_code.py")


def code(name):
    """The ``file.py:name`` of one of the user's rewards or tasks."""
    return f"{USER_CODE}:{name}"


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(run):
    return read_jsonl(run / "metrics.jsonl")


def repeatable_metrics(run):
    """A run's metrics, less those that depend on the clock."""
    clock = ("timestamp", "run_id", "seconds/")
    return [{k: v for k, v in line.items() if not k.startswith(clock)} for line in metrics(run)]


def weights(run):
    """The bytes of each tensor of a run's adapter."""
    tensors = load_file(run / "adapter" / "adapter_model.safetensors")
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def contents(folder):
    """The bytes of every file in a folder."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
