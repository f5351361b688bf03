"""Score a should-respond adapter on cases that were written without sight of the generator.

uv run benchmarks/independent.py runs/NAME/adapter [--prompt-template FILE]

All are model-written and model-labelled. Only "development" may be looked at to improve the
generator or the settings. The others are for reporting: never train or tune on them.
"""

import argparse
import json
import tempfile
from pathlib import Path

import ratoon
from ratoon.integrations.elizaos.chats import Case
from ratoon.integrations.elizaos.should_respond import PromptTemplate


def as_chat(line: str, template: PromptTemplate) -> str:
    """A case in the layout that ``--data`` takes."""
    case = Case(**json.loads(line), kind="", reason="", scene=0, phrase="")
    messages = [
        {"role": "user", "content": template.prompt(case)},
        {"role": "assistant", "content": template.reply(case.agent, case.reason, case.action)},
    ]
    return json.dumps({"messages": messages})


def main() -> None:
    parser = argparse.ArgumentParser(description="Score an adapter on independent cases.")
    parser.add_argument("adapter", type=Path)
    parser.add_argument(
        "--cases", choices=["independent", "fresh", "development"], default="independent"
    )
    parser.add_argument("--prompt-template", type=Path)
    args = parser.parse_args()
    template = PromptTemplate()
    if args.prompt_template:
        template = PromptTemplate(args.prompt_template.read_text(encoding="utf-8"))
    cases = Path(__file__).with_name(f"{args.cases}_cases.jsonl").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "cases.jsonl")
        data.write_text("\n".join(as_chat(line, template) for line in cases.splitlines()))
        result = ratoon.evaluate(task="should-respond", data=data, adapter=args.adapter)
    print(json.dumps(result.summary()))


if __name__ == "__main__":
    main()
