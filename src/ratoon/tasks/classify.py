"""The task ``classify``: a text goes in, and one of the known labels comes out."""

import difflib
import logging
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from ratoon.core.episodes import Chat, Outcome, Problem
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Policy, Split, Task
from ratoon.formats.labelled import MAX_LABELS, LabelledRow, is_free_text, label_key, read_labelled
from ratoon.formats.rows import Reading
from ratoon.tasks.builder import (
    BuildContext,
    ConstrainConfig,
    LabelsConfig,
    RowsBuilder,
    SavedProblems,
)
from ratoon.tasks.dataset import Dataset, Files, HoldOut, named_in

logger = logging.getLogger(__name__)

# A short answer is quick to score, and an accuracy needs many: 2,000 give about ±1.3 points.
_TEST, _VALIDATION = HoldOut(0.2, 2000), HoldOut(0.05, 300)
_SHOWN = 5


class LabelledTask(Task):
    """A task whose answer is one of a few labels, which are saved with the trained weights."""

    labels: Sequence[str] = ()


class ClassifyTask(LabelledTask):
    """Learns to write each text's label, as any reply is learned.

    The model thus answers with a label in any runtime. Ratoon also constrains it to the labels.

    Attributes:
        labels: The given ones, and those of the training rows or else of the test rows.
    """

    metric = "accuracy"
    defaults = MappingProxyType({"method": "sft", "optimizer": "muon", "lr_scheduler": "linear"})

    def __init__(
        self,
        files: Files,
        *,
        constrain: bool = True,
        labels: Sequence[str] = (),
        has_teacher: bool = False,
    ) -> None:
        self._files, self._constrain, self._has_teacher = files, constrain, has_teacher
        self._given = labels
        self._spellings = {label_key(label): label for label in labels}
        dataset = Dataset(files, self._read, self._pose, _TEST, _VALIDATION)
        self._splits, self.refused = dataset.splits, dataset.refused
        known = self._splits["train"] or self._splits["test"]
        self.labels = tuple(sorted({*labels, *(p.label for p in known if p.label)}))
        if has_teacher and len(self.labels) < 2:
            raise ConfigError("Name two or more labels for the teacher, as in --labels spam,ham.")
        warn_of_unknown_labels(self._splits["test"], self.labels)

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        reply = await policy(problem.row["messages"], labels=self.labels if self._constrain else ())
        answer = reply.text.strip()
        if problem.label is None:
            return Outcome(None, prediction=answer, probability=reply.probability)
        right = label_key(answer) == label_key(problem.label)
        prediction = problem.label if right else answer
        return Outcome(float(right), prediction=prediction, probability=reply.probability)

    def _read(self, path: Path, columns: Mapping[str, str]) -> Reading[LabelledRow]:
        reading = read_labelled(path, columns=columns, needs_labels=not self._has_teacher)
        for label, _ in Counter(row.label for row in reading.rows if row.label).most_common():
            if (usual := self._spellings.setdefault(label_key(label), label)) != label:
                logger.info("%s: the label %r is read as %r.", path, label, usual)
        rows = [
            replace(row, label=row.label and self._spellings[label_key(row.label)])
            for row in reading.rows
        ]
        labelled = [(row.label, row.origin) for row in rows if row.label]
        # A few labels among texts that a teacher will label say little about the whole.
        if (
            path == self._files.data
            and labelled
            and not (self._given and len(labelled) < len(rows))
        ):
            _check_labels(labelled, path, columns)
        return replace(reading, rows=rows)

    def _pose(self, row: LabelledRow) -> Problem:
        asked = {"role": "user", "content": row.text}
        return Problem(
            id=row.origin,
            row={"messages": (asked,)},
            demonstration=Chat((asked, {"role": "assistant", "content": row.label}))
            if row.label
            else None,
            label=row.label,
            family=fingerprint(label_key(row.text)),
            level=named_in(row.fields, "difficulty"),
        )


def warn_of_unknown_labels(test: Sequence[Problem], known: Collection[str]) -> None:
    """Name the test's labels that the model cannot answer. If that is all of them, refuse."""
    keys = set(map(label_key, known))
    strangers = [p for p in test if p.label and label_key(p.label) not in keys]
    if not strangers:
        return
    listing = _listing({str(p.label): p.id for p in reversed(strangers)}, known)
    if len(strangers) == len(test):
        raise DataError(
            f"None of the test's labels is among those of training, {reprlib.repr([*known])}:"
            + listing
        )
    logger.warning(
        "Test rows whose label is absent from training, and so will count as wrong: %d.%s",
        *(len(strangers), listing),
    )


def _check_labels(rows: Sequence[tuple[str, str]], path: Path, columns: Mapping[str, str]) -> None:
    """Each row is a label and its origin."""
    labels = [label for label, _ in rows]
    counts, column = Counter(labels), columns["label"]
    if len(counts) == 1:
        problem = f"every row has the label {labels[0]!r}, and a classifier needs two or more"
        raise DataError(problem, str(path), column)
    if is_free_text(labels):
        raise DataError(
            f"is free text and not labels: its {len(rows)} rows have {len(counts)} different "
            f"values, such as {reprlib.repr(labels[0])}. Name another column with --columns "
            "label=NAME or, to learn to write these, use --task chat --columns "
            f"prompt={columns['text']},response={column}",
            *(str(path), column),
        )
    if len(counts) > MAX_LABELS:
        problem = f"has {len(counts):,} labels, and a classifier may have {MAX_LABELS:,}"
        raise DataError(problem, str(path), column)
    if alone := {label: origin for label, origin in rows if counts[label] == 1}:
        logger.warning(
            "Labels seen only once, which is too few to learn and to test: %d.%s",
            *(len(alone), _listing(alone, counts.keys() - alone.keys())),
        )


def _listing(origins: Mapping[str, str], others: Collection[str]) -> str:
    """A line for each of the first labels, with any other that it may be a misspelling of."""
    lines = []
    for label, origin in list(origins.items())[:_SHOWN]:
        near = difflib.get_close_matches(label, others, 1, 0.8)
        lines.append(f"\n  {origin}: {label!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    return "".join(lines) + (f"\n  and {len(origins) - _SHOWN} more" * (len(origins) > _SHOWN))


class ClassifyBuilder(RowsBuilder, ConstrainConfig, LabelsConfig):
    """Texts with one label each."""

    on_rows = True

    def build(self, context: BuildContext) -> Task:
        if (files := self.files(context)) is None:
            raise ConfigError("--task classify needs --data: a file of texts with labels.")
        return ClassifyTask(
            files, constrain=self.constrain, labels=self.labels, has_teacher=context.has_teacher
        )

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        labels = sorted({str(problem.label) for problem in saved.problems})
        return ClassifyTask(Files(None), constrain=self.constrain, labels=labels)
