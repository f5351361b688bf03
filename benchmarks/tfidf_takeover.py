"""How many of Banking77's calls TF-IDF with logistic regression could take over, at 95 % agreement.

uv run benchmarks/tfidf_takeover.py banking77

It holds a fifth of the training file out, and finds its confidence there by Ratoon's own test.
"""

import argparse
import csv
import random
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from tfidf import features

from ratoon.continual.takeover.guarantee import Trial, find_threshold


def read(path):
    with path.open(newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def trials(model, rows):
    chances = model.predict_proba([text for text, _ in rows])
    return [
        Trial(each.max(), model.classes_[each.argmax()] == label)
        for each, (_, label) in zip(chances, rows, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = read(folder / "train.csv")
    random.Random(0).shuffle(rows)
    held = len(rows) // 5
    model = make_pipeline(features(), LogisticRegression(C=10, max_iter=1000))
    model.fit(*zip(*rows[held:], strict=True))
    tried, test = trials(model, rows[:held]), trials(model, read(folder / "test.csv"))
    found = find_threshold(tried[: held // 4], [tried[held // 4 :]], 0.95, 0.05)
    taken = [trial.agrees for trial in test if trial.confidence >= found.confidence]
    print(f"{len(taken) / len(test):.1%} taken over, at {sum(taken) / len(taken):.1%} agreement")


if __name__ == "__main__":
    main()
