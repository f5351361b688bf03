"""The commands that serve a model and keep improving it."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ratoon
from ratoon.cli.terminal import Json, Switch, run, show_table, takes
from ratoon.core.progress import printable

if TYPE_CHECKING:
    from ratoon.commands.kinds import KindsResult
    from ratoon.commands.registry import ModelsResult
    from ratoon.commands.watch import WatchResult
    from ratoon.store.history import Model, PromoteResult, Version


@takes("ratoon.serve.settings:ServeConfig")
def serve(*, as_json: Json = False, **settings: Any) -> int:
    """Answer OpenAI clients with the registry's live model and keep their calls, until Ctrl-C.

    Examples:
      ratoon serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
      ratoon serve --adapter runs/first
      ratoon serve --upstream http://localhost:8080/v1 --take-over 0.95
    """

    def show(url: str) -> None:
        words = f"The endpoint is at {url}/v1, and the dashboard at {url}/dashboard/"
        print(json.dumps({"url": url}) if as_json else words, flush=True)

    ratoon.serve_model(listening=show, **settings)
    return 0


@takes("ratoon.dashboard.settings:DashboardConfig")
def dashboard(*, as_json: Json = False, **settings: Any) -> int:
    """Show runs, calls, trajectories and models in a browser, until Ctrl-C. It loads no model.

    Example:
      ratoon dashboard --runs runs --port 8001
    """

    def show(url: str) -> None:
        words = f"The dashboard is at {url}/dashboard/"
        print(json.dumps({"url": url}) if as_json else words, flush=True)

    ratoon.serve_dashboard(listening=show, **settings)
    return 0


@takes("ratoon.continual.settings:WatchConfig")
def watch(
    config: Path | None = None,
    /,
    *,
    once: Switch = False,
    retry_failed: Switch = False,
    as_json: Json = False,
    **settings: Any,
) -> int:
    """Train on new windows as they close, and promote a result that beats the live version.

    Example:
      ratoon watch --min-trajectories 500 --suite nightly --canary 0.1

    Args:
        config: A TOML file of settings. Flags override it.
        once: Look once, make at most one round of each model, and exit.
        retry_failed: First free the data of the rounds that failed.
    """
    return run(
        lambda p: ratoon.watch(
            config, once=once, retry_failed=retry_failed, progress=p, **settings
        ),
        _show_watch,
        as_json,
        failed=lambda result: result.failed,
    )


def _show_watch(result: "WatchResult") -> None:
    from ratoon.commands.watch import round_in_words

    for done in result.rounds:
        print(round_in_words(done))
    for name, reason in result.waiting.items():
        print(f"{name}: {reason}")


@takes("ratoon.store.settings:RegistryConfig")
def kinds(*, as_json: Json = False, **settings: Any) -> int:
    """List the kinds of call that `serve` has captured, and what taking them over has saved.

    Example:
      ratoon kinds --name default
    """
    return run(lambda _: ratoon.kinds(**settings), _show_kinds, as_json)


def _show_kinds(result: "KindsResult") -> None:
    if not result.kinds:
        print(f"There are no such calls in {result.store}. `ratoon serve` captures them.")
        return
    rows = [
        [k["name"], f"{k['calls']:,}", f"{k['tokens']:,}", k["sort"], k["state"]]
        for k in result.kinds
    ]
    show_table([["Kind", "Calls", "Upstream tokens", "Answers", "State"], *rows])
    for kind in result.kinds:
        lines = [f"{kind['name']}  {textwrap.shorten(kind['prompt'], 150, placeholder=' …')}"]
        lines += [f"Deciding fields: {', '.join(kind['deciding'])}."] if kind["deciding"] else []
        lines += [kind["reason"], *([_savings(kind)] if kind["share"] is not None else [])]
        print(printable("\n    ".join(lines)))
    if result.others:
        print(f"Calls of rarer kinds, or with images: {result.others:,}.")


def _savings(kind: Mapping[str, Any]) -> str:
    audits = kind["audits"] and f"{kind['agreement']:.1%} of {kind['audits']:,} audits agreed"
    return (
        f"{kind['share']:.0%} of its calls were answered locally, and {audits or 'none audited'}. "
        f"Saved: about {kind['tokens_saved']:,} tokens and {kind['seconds_saved']:,.0f} seconds."
    )


@takes("ratoon.commands.settings:ModelsConfig")
def models(*, as_json: Json = False, **settings: Any) -> int:
    """List each model's versions, with their data and evidence, and its history.

    Example:
      ratoon models --name default
    """
    return run(lambda _: ratoon.models(**settings), _show_models, as_json)


@takes("ratoon.continual.settings:PromoteConfig")
def promote(
    candidate: str, /, *, force: Switch = False, as_json: Json = False, **settings: Any
) -> int:
    """Make an adapter live, if it is measurably better than the live one and breaks no guard.

    Example:
      ratoon promote runs/first --suite nightly --guard safety

    Args:
        candidate: A run's folder, a PEFT folder, or a version's number.
        force: Go ahead whatever the evidence. The history says so.
    """
    return run(
        lambda p: ratoon.promote(candidate, force=force, progress=p, **settings),
        _show_decision,
        as_json,
        failed=lambda result: not result.passed,
    )


@takes("ratoon.store.settings:RegistryConfig")
def rollback(*, as_json: Json = False, **settings: Any) -> int:
    """End the canary, or without one go back to the previous live version.

    Example:
      ratoon rollback --name default
    """
    return run(lambda _: ratoon.rollback(**settings), _show_decision, as_json)


def _show_decision(result: "PromoteResult") -> None:
    rows = [
        [
            found["suite"] or ("(its users)" if found["role"] == "canary" else "(the task)"),
            found["role"],
            str(found["n"]),
            found["metric"],
            _gain(found),
        ]
        for found in result.evidence
    ]
    if rows:
        show_table([["Suite", "Role", "Problems", "Score", "Gain (95% interval)"], *rows])
    for sentence in (*result.reasons, result.in_words):
        print(sentence)


def _show_models(result: "ModelsResult") -> None:
    if not result.models:
        print(f"There are no models in {result.store}. `ratoon promote RUN` adds one.")
    for model in result.models:
        _show_model(model)


def _show_model(model: "Model") -> None:
    from ratoon.store.history import PromoteResult, version_label

    print(f"Model {model.name}, on {model.base}")
    rows = []
    for version in model.versions:
        judged = [found for found in model.evidence(version.number) if found["role"] != "guard"]
        against = judged and version_label(model.name, judged[-1]["against"])
        latest = f"{_gain(judged[-1])} against {against}" if judged else ""
        latest = latest or model.round_result(version.number) or "none"
        rows.append([str(version.number), model.status(version.number), _data(version), latest])
    show_table([["Version", "Status", "Trained on", "Latest evidence"], *rows])
    for change in model.history:
        decision = PromoteResult.of(change)
        print(f"{change.time:%Y-%m-%d %H:%M} UTC  {decision.in_words}")
        for reason in decision.reasons:
            print(f"    {reason}")
        for side in (f[arm] for f in change.evidence for arm in ("canary", "live") if arm in f):
            print(f"    {version_label(model.name, side['version'])}: {_earned(side)}")


def _earned(side: Mapping[str, Any]) -> str:
    mean = "none" if side["mean"] is None else f"{side['mean']:.3g}"
    return f"mean reward {mean}, users {side['users']:,}, rewards {side['rewards']:,}"


def _data(version: "Version") -> str:
    if not (data := version.details.get("data")):
        return "unknown"
    return ", ".join(filter(None, [data["task"], version.data_size or data["path"]]))


def _gain(found: Mapping[str, Any]) -> str:
    difference, interval = found.get("difference"), found.get("interval")
    figure = "" if difference is None else f" {difference:+.3g}"
    ends = " ({:+.3g} to {:+.3g})".format(*interval) if interval else ""
    return f"{found['verdict']}{figure}{ends}"
