"""Finished runs with chosen test results, which no tiny model could be trained to."""

from dataclasses import replace

from ratoon.core.files import write_atomically
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.report import listed, render_report
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.store.runs import RunFolder
from ratoon.training.settings import TrainConfig
from ratoon.training.status import StatusFile
from tests.dashboard.dashboards import begin_run, make_step


def always_responding(per_label, text=""):
    """From a model that gives no label to one that always gives the same."""

    def trial(label, number, answer):
        prompt = f"Decide.\nIs {label} {number} for me?{text}\nAnswer with one word."
        messages = {"role": "user", "content": prompt}, {"role": "assistant", "content": answer}
        scored = Trial(f"{label}-{number}", float(answer == label), label=label, prediction=answer)
        return replace(scored, messages=messages)

    cases = [(label, n) for label in ("RESPOND", "IGNORE", "STOP") for n in range(per_label)]
    return Evidence(
        {
            stage: Evaluation("balanced accuracy", tuple(trial(*case, answer) for case in cases))
            for stage, answer in {START: f"mumble{text}", "grpo": "RESPOND"}.items()
        }
    )


def finish_run(path, evidence, warning=None, model="tiny"):
    journal, folder, status = begin_run(path, model, steps=3), RunFolder(path), StatusFile()
    with status.training(folder, 0, []):
        for score in (0.25, 0.75, 0.5):
            make_step(journal, score, **({f"reward/{warning}": 1.0} if warning else {}))
        for stage, evaluation in evidence.evaluations.items():
            folder.save_evaluation(stage, evaluation.record())
            status.tested(stage)
        if warning:
            status.warn(warning, 3)
    settings, warnings = listed(TrainConfig.load(folder.config)), [*status.status.warnings]
    page = render_report(model, evidence, journal.lines, warnings, settings)
    write_atomically(folder.report, page)
