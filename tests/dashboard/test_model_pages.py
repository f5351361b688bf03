"""What the pages say of versions, canaries, suites and kinds, once the servers are gone."""

import html
import json
import re
import shutil

import pytest

import ratoon
from ratoon.backends.settings import ModelConfig
from ratoon.dashboard import kinds
from ratoon.evaluation.suites import add_run
from ratoon.evaluation.verdicts import CanaryTest
from ratoon.store.runs import RunFolder
from tests.dashboard.dashboards import (
    add_call,
    add_comparison,
    add_kind,
    add_suite,
    add_version,
    begin_run,
    evaluation,
)


def test_a_canary_that_won_and_was_rolled_back_keeps_its_figures_by_version(
    reader, local, tmp_path, cli
):
    test, version = CanaryTest((0, 1)), add_version(local, "default", tmp_path / "adapter")
    for n in range(60):
        test.add(f"u{n}", n % 2, canary=bool(n % 2))
    won = {"role": "canary", "against": 0, "metric": "mean reward"} | test.summary()
    local.registry.promote(version, against=0, details={"evidence": [won]})
    local.registry.rollback("default")
    sides = (
        "default@1 mean reward 1 from 12 users and 12 rewards default@0 (base model) mean reward 0"
    )

    assert sides in reader.read("/models")
    assert sides in reader.read("/models", "default")
    said = cli("models", "--database-url", f"sqlite:///{local.name}").out
    assert "default@0 (base model): mean reward 0, users 12" in said


def test_a_canary_that_is_ended_by_hand_keeps_its_figures_so_far(reader, local, tmp_path):
    version = add_version(local, "default", tmp_path / "adapter")
    local.registry.promote(version, against=0, share=0.5)
    add_call(local, 0.25, arm="live", version=0)
    add_call(local, 0.75, arm="canary", version=1)

    assert ratoon.rollback(database_url=f"sqlite:///{local.name}").canary is None
    assert re.search(
        r"rollback default@1 inconclusive \+0.5 .* default@1 mean reward 0.75 from 1 user ",
        reader.read("/models", "default"),
    )


@pytest.mark.parametrize("details", [{"run_id": "id"}, {}], ids=["by its id", "by its weights"])
def test_a_version_links_to_its_run_only_while_the_folder_holds_that(reader, local, runs, details):
    folder = runs / "first"
    begin_run(folder)
    source = folder / "adapter"
    add_version(local, "default", source, source=str(source), config={"lr": 1}, **details)
    model = reader.link("/models", "default")
    assert reader.link(model, "first") == reader.link("/", "first")

    RunFolder(folder).describe("another", "problems", (folder / "config.toml").read_text())
    (source / "adapter_model.safetensors").write_text("other weights")
    assert "The run is gone: its folder now holds another." in reader.read(model)
    assert "/runs/" not in reader.get(model).text.replace(str(runs), "")

    shutil.rmtree(folder)
    assert "The run is gone: its folder was moved or removed" in reader.read(model)


def test_a_suite_shows_its_comparisons_and_its_scores_by_version(reader, local, tmp_path):
    add_suite(local, "nightly", [])
    add_comparison(local, "default@0", "default@1", suite="nightly")
    add_comparison(local, "base", "elsewhere")

    page = reader.read("/suites", "nightly")
    assert "default@1 against default@0 (base model) better +0.2999" in page
    assert not re.search("elsewhere|Nothing has been scored", page)
    assert "elsewhere is better than base model: The gain" in reader.read(
        "/comparisons", "elsewhere"
    )

    add_version(local, "default", tmp_path / "adapter")
    for adapter in (None, local.registry.adapter("default", 1)):
        policy = ModelConfig(model="tiny", adapter=adapter)
        add_run(local, "nightly", policy, evaluation(0.5), 0, baseline=False)
    assert re.search(r"2 default@1 .* 1 tiny \(base model\)", reader.read("/suites", "nightly"))


def test_a_kind_shows_why_it_stays_upstream_and_then_what_taking_it_over_did(
    reader, local, monkeypatch
):
    monkeypatch.setattr(kinds, "REST", 0)
    system = "Say whether the code is hot or cold."
    add_kind(local, system, [{}] * 12)
    [kind] = ratoon.kinds(database_url=f"sqlite:///{local.name}").kinds
    name = kind["name"]
    assert f"upstream {kind['reason']} 12" in reader.read("/kinds")
    assert reader.get(reader.link("/kinds", "12")).text.count("/call?") == 12

    offered = {"kind": name, "version": 1}
    answered = offered | {"is_local": True, "tokens_saved": 100, "seconds_saved": 2}
    audited = [offered | {"is_drawn": True, "agrees": agrees} for agrees in (True, False)]
    add_kind(local, system, [*audited, *[answered] * 6])

    assert "20 75.0% 50.0% of 2 audits 600 tokens 12 seconds" in reader.read("/kinds")
    page = reader.link("/kinds", name)
    charts = re.findall('data-chart="([^"]*)"', reader.get(page).text)
    agreement, share, _ = (json.loads(html.unescape(chart))["lines"] for chart in charts)
    assert [[y for _, y in line["points"]] for line in agreement] == [[1, 0.5], [0.9, 0.9]]
    assert [y for _, y in share[0]["points"]] == [0] * 2 + [0.5] * 6 + [0] * 4
    assert reader.link(page, "Its calls") == f"/calls?kind={name.replace(':', '%3A')}"
