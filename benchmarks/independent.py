"""Score a should-respond adapter on cases that were written without sight of the generator.

uv run benchmarks/independent.py runs/NAME/adapter

The cases are model-written and model-labelled. They are for reporting: never train or tune on them.
"""

import argparse
import json
import tempfile
from pathlib import Path

import ratoon
from ratoon.tasks.should_respond import PromptTemplate
from ratoon.tasks.should_respond.generator import Case

CASES = Path(__file__).with_name("independent_cases.jsonl")


def as_chat(line: str) -> str:
    """A case under the default prompt, in the layout that ``--data`` takes."""
    case = Case(**json.loads(line), kind="", reason="", scene=0, phrase="")
    template = PromptTemplate()
    messages = [
        {"role": "user", "content": template.prompt(case)},
        {"role": "assistant", "content": template.reply(case.agent, case.reason, case.action)},
    ]
    return json.dumps({"messages": messages})


def main() -> None:
    parser = argparse.ArgumentParser(description="Score an adapter on the independent cases.")
    parser.add_argument("adapter", type=Path)
    adapter = parser.parse_args().adapter
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "cases.jsonl")
        data.write_text("\n".join(map(as_chat, CASES.read_text(encoding="utf-8").splitlines())))
        result = ratoon.evaluate(task="should-respond", data=data, adapter=adapter)
    print(json.dumps(result.summary()))


if __name__ == "__main__":
    main()
