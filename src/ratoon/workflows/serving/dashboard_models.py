"""The dashboard's pages on models, and on the windows that they learn from."""

from collections import defaultdict
from dataclasses import dataclass

from ratoon.serve.dashboard import Page, Paged, PageNumber
from ratoon.serve.routing import Router
from ratoon.store import NotFoundError, Store
from ratoon.workflows.logs.selection import describe_reasons, left_out, select
from ratoon.workflows.registry.results import Model
from ratoon.workflows.serving.dashboard_runs import RunPages
from ratoon.workflows.settings.logs import LogsConfig


@dataclass(frozen=True)
class ModelPages:
    store: Store
    runs: RunPages
    served: str
    router: Router

    def windows(self, page: PageNumber = 1) -> Page:
        """What `ratoon windows` would list, with a window's scenarios in one row."""
        found = select(self.store.entries(), LogsConfig(), None)
        scenarios, rounds = defaultdict(list), defaultdict(list)
        for window in reversed(found):
            scenarios[window.window_id].append(window)
        for each in self.store.ledger.rounds():
            for window_id in each.details.get("windows", ()):
                rounds[window_id].append(each)
        paged = Paged(list(scenarios.items()), page)
        rows = [
            {
                "id": window_id,
                "start": min((part.start for part in parts if part.start), default=None),
                "scenarios": len(parts),
                "ready": sum(len(part.ready) for part in parts),
                "evaluation": sum(len(part.evaluation) for part in parts),
                "left_out": describe_reasons(left_out(parts)),
                "rounds": rounds[window_id],
            }
            for window_id, parts in paged.rows
        ]
        totals = {
            "Ready to train on": sum(len(window.ready) for window in found),
            "Kept for evaluation": sum(len(window.evaluation) for window in found),
            "Left out": left_out(found).total(),
        }
        return Page("windows", paged=paged, windows=rows, totals=totals)

    def models(self, page: PageNumber = 1) -> Page:
        paged = Paged(self._names(), page)
        models = list(map(self._model, paged.rows))
        return Page(
            "models", paged=paged, models=models, name=self.served, server=self.router.status()
        )

    def model(
        self, name: str, versions: PageNumber = 1, history: PageNumber = 1, rounds: PageNumber = 1
    ) -> Page:
        if name not in self._names():
            raise NotFoundError("The store has no model of this name.")
        model = self._model(name)
        return Page(
            "model",
            model=model,
            base=self.store.registry.base(name),
            versions=Paged(model.versions[::-1], versions),
            history=Paged(model.history[::-1], history),
            rounds=Paged(self.store.ledger.rounds(name)[::-1], rounds),
            run_at=self.runs.locator(),
        )

    def _names(self) -> list[str]:
        """A model's first round of training comes before its first version."""
        return sorted({*self.store.registry.names(), *(r.name for r in self.store.ledger.rounds())})

    def _model(self, name: str) -> Model:
        registry = self.store.registry
        return Model(name, tuple(registry.versions(name)), tuple(registry.history(name)))
