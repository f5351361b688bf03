"""Score a should-respond adapter on files of cases, beside two rules that need no model.

uv run benchmarks/gate.py runs/NAME FILE [FILE ...]

The cases in this folder are model-written and model-labelled, without sight of the generator. Only
development_cases.jsonl may be looked at to improve the generator or the settings. The others are
for reporting: never train or tune on them.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import ratoon
from ratoon.formats import read_records


def names(text, name):
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE) is not None


def named(case):
    """Respond if the last line names the agent."""
    return names(case["lines"][-1][1], case["agent"])


def named_or_next(case):
    """That, or if it names no other speaker and the agent spoke last before its author."""
    author, text = case["lines"][-1]
    others = [speaker for speaker, _ in case["lines"] if speaker != author]
    is_next = others[-1:] == [case["agent"]] and not any(names(text, other) for other in others)
    return named(case) or is_next


def balanced_accuracy(rule, cases):
    right = defaultdict(list)
    for case in cases:
        right[case["action"]].append(case["action"] == ("RESPOND" if rule(case) else "IGNORE"))
    return fmean(map(fmean, right.values()))


def main():
    parser = argparse.ArgumentParser(description="Score an adapter on files of cases.")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--prompt-template", type=Path)
    args = parser.parse_args()
    for file in args.files:
        result = ratoon.evaluate(
            task="should-respond",
            data=file,
            adapter=args.adapter,
            prompt_template=args.prompt_template,
        ).evaluation
        cases = [record.fields for record in read_records(file).rows]
        rules = (
            f"{rule.__name__} {balanced_accuracy(rule, cases):.1%}"
            for rule in (named, named_or_next)
        )
        print(f"{file.name}: {result.describe(result.estimate)} on {result.n}; {', '.join(rules)}")


if __name__ == "__main__":
    main()
