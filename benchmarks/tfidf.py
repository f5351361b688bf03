"""Score TF-IDF with logistic regression on the very rows that a classifier's run had.

uv run benchmarks/tfidf.py runs/NAME

The strength of its regularisation is chosen on the run's validation rows.
"""

import argparse
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union

from ratoon.evaluation.comparison import compare
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.store.runs import RunFolder
from ratoon.tasks.classify import ClassifyTask
from ratoon.tasks.dataset import Files
from ratoon.training.settings import TrainConfig

STRENGTHS = 1, 10, 100


def features():
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    run = RunFolder(parser.parse_args().run)
    config = TrainConfig.load(run.config)
    task = ClassifyTask(Files(config.data, config.eval_data, config.split_seed, config.columns))
    problems = {split: task.problems(split) for split in ("train", "validation", "test")}
    texts = {split: [p.row["messages"][0]["content"] for p in ps] for split, ps in problems.items()}
    labels = {split: [p.label for p in ps] for split, ps in problems.items()}

    vectorizer = features().fit(texts["train"])
    rows = {split: vectorizer.transform(found) for split, found in texts.items()}
    fitted = (
        LogisticRegression(C=c, max_iter=1000).fit(rows["train"], labels["train"])
        for c in STRENGTHS
    )
    best = max(fitted, key=lambda model: model.score(rows["validation"], labels["validation"]))

    answers = zip(problems["test"], best.predict(rows["test"]), strict=True)
    trials = (Trial(p.id, float(said == p.label), family=p.family) for p, said in answers)
    simple, learned = Evaluation("accuracy", tuple(trials)), Evaluation.read(run.evaluation("sft"))
    print(f"TF-IDF with C = {best.C}: {simple.describe(simple.estimate)}")
    print(f"The run: {learned.describe(learned.estimate)}")
    print(f"The run's paired lead: {learned.describe(compare(simple, learned).gain, '+')}")


if __name__ == "__main__":
    main()
