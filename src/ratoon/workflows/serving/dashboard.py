"""The dashboard that `serve` mounts."""

from pathlib import Path

from fastapi import FastAPI

from ratoon.serve.dashboard import dashboard_app
from ratoon.serve.routing import Router
from ratoon.store import Store
from ratoon.workflows.serving.dashboard_evidence import EvidencePages
from ratoon.workflows.serving.dashboard_models import ModelPages
from ratoon.workflows.serving.dashboard_runs import RunPages


def dashboard(store: Store, runs: Path, name: str, router: Router) -> FastAPI:
    """Pages without guards of their own.

    Args:
        store: It need not exist yet.
        runs: A folder, which need not exist either.
        name: That of the model which the server answers for.
        router: The server's.
    """
    training, evidence = RunPages(runs), EvidencePages(store)
    models = ModelPages(store, training, name, router)
    return dashboard_app(
        {
            "/": training.runs,
            "/runs/{key}": training.run,
            "/runs/{key}/rollouts": training.rollouts,
            "/windows": models.windows,
            "/models": models.models,
            "/model": models.model,
            "/comparisons": evidence.comparisons,
            "/comparisons/{number}": evidence.comparison,
            "/suites": evidence.suites,
            "/suite": evidence.suite,
        }
    )
