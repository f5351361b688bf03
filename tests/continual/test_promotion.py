import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import ratoon
from ratoon.evaluation import trained_on
from ratoon.store.database import ConflictError
from ratoon.store.store import Store
from ratoon.tokens.files import RENDERING_FILE

TASKS = Path(__file__).with_name("promotion_tasks.py")
WEIGHTS = "adapter_model.safetensors"
FLOAT32 = {"precision": "float32"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The store is the local one of an empty folder, unless a test names another."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scaled(sft_run, tmp_path):
    """Makes an adapter, from no run, with a multiple of what the run learned."""

    def make(factor):
        folder = shutil.copytree(sft_run.adapter, tmp_path / f"times-{factor}")
        tensors = load_file(folder / WEIGHTS)
        changed = {k: v * factor if "lora_B" in k else v for k, v in tensors.items()}
        save_file(changed, folder / WEIGHTS)
        return folder

    return make


@pytest.fixture
def unseen():
    """A test of an adapter's own answers, which sees any rise in the chance of a yes."""
    return {"task": f"{TASKS}:confident", "eval_size": 280, "max_tokens": 4, **FLOAT32}


def task(name):
    return {"task": f"{TASKS}:{name}", "eval_size": 12, "max_tokens": 1, "reward_range": (0, 1)}


def statuses(**settings):
    [model] = ratoon.models(**settings).models
    return [model.status(version.number) for version in model.versions]


def test_a_run_that_leads_on_recorded_answers_is_a_canary_and_is_listed_with_its_evidence(
    sft_run, database_url
):
    store = {"database_url": database_url}
    result = ratoon.promote(sft_run.output, **store, **FLOAT32)
    assert (result.action, result.live, result.share, result.reasons) == ("canary", 0, 0.1, ())
    [evidence] = result.evidence
    assert (evidence["against"], evidence["n"]) == (0, 6)
    assert evidence["difference"] == pytest.approx(sft_run.gain, abs=1e-4)
    assert ratoon.promote(1, force=True, **store).live == 1
    assert ratoon.promote(sft_run.adapter, **store).action == "none"

    [model] = json.loads(json.dumps(ratoon.models(**store).summary()))["models"]
    [version] = model["versions"]
    assert (version["status"], version["data"]["task"]) == ("live", "chat")
    assert (version["config"]["sft_steps"], version["result"]["gain"]) == (12, sft_run.gain)
    assert [change["action"] for change in model["history"]] == ["canary", "promote"]
    with Store(database_url) as opened:
        comparison = opened.evidence.get(version["evidence"][0]["comparison"]).content
        kept = {file.name for file in opened.registry.adapter("default", 1).iterdir()}
    assert kept == {"adapter_config.json", WEIGHTS, RENDERING_FILE, trained_on.FILE}
    assert (comparison["a"]["name"], comparison["b"]["name"]) == ("default@0", "default@1")

    assert ratoon.rollback(**store).live == 0
    assert statuses(**store) == ["rolled back"]
    assert ratoon.promote(1, **store).canary == 1


def test_a_candidate_must_beat_the_live_version_and_not_only_the_base(scaled, unseen):
    assert ratoon.promote(scaled(0.2), **unseen).live == 1
    assert ratoon.promote(scaled(1), **unseen).live == 2
    result = ratoon.promote(scaled(0.4), **unseen)
    assert (result.passed, result.live, result.evidence[0]["against"]) == (False, 2, 2)
    assert "worse than default@2" in result.reasons[0]
    assert statuses() == ["replaced", "live", "declined"]


def test_the_tries_against_one_live_version_share_one_chance_of_error(scaled):
    results = [ratoon.promote(scaled(factor), **task("unformatted")) for factor in (0, -1, -2)]
    levels = [change.details["level"] for change in ratoon.models().models[0].history]
    assert not any(result.passed for result in results)
    assert levels == pytest.approx([0.05 / 2, 0.05 / 6, 0.05 / 12])


@pytest.mark.parametrize("factor", [0, -1])
def test_an_idle_or_damaged_adapter_is_declined(scaled, unseen, factor):
    result = ratoon.promote(scaled(factor), **unseen)
    assert (result.action, result.live) == ("decline", 0)


def test_not_even_force_puts_weights_that_are_no_numbers_to_work(scaled, unseen):
    result = ratoon.promote(scaled(float("nan")), force=True, **unseen)
    assert (result.action, result.reasons) == ("decline", ("Its weights hold NaN or infinity.",))


def test_force_is_recorded_with_what_it_overrode(scaled, unseen):
    assert not ratoon.promote(scaled(1), force=True, **unseen).forced
    measured = ratoon.promote(scaled(0), force=True, **unseen)
    blind = ratoon.promote(scaled(-1), force=True)
    assert (measured.forced, measured.live, measured.evidence[0]["verdict"]) == (True, 2, "worse")
    assert (blind.forced, blind.live, blind.evidence) == (True, 3, ())
    history = ratoon.models().models[0].history
    assert [change.forced for change in history] == [False, True, True]
    assert history[2].details["reasons"] == ["It was not compared with the live version."]


def test_a_canary_passes_the_same_gate_and_leaves_the_live_version_be(scaled, unseen):
    assert ratoon.promote(scaled(0), canary=0.1, **unseen).canary is None
    result = ratoon.promote(scaled(1), canary=0.1, name="default", **unseen)
    assert (result.action, result.live, result.canary, result.share) == ("canary", 0, 2, 0.1)
    assert ratoon.promote("default@canary", **unseen).live == 2


def test_a_better_score_does_not_make_up_for_a_lost_format(sft_run):
    result = ratoon.promote(sft_run.output, **task("unformatted"))
    assert (result.passed, result.evidence[0]["verdict"]) == (False, "better")
    assert result.reasons == (
        "On the task, the share of replies in a valid format fell from 100.0% to 0.0%.",
    )
    assert ratoon.promote(1, **task("unformatted"), max_format_drop=1).passed


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (task("indifferent"), None),
        (task("contrary"), "it is worse than default@0"),
        (task("failing_at_times") | {"eval_size": 30}, "rollouts with a score fell"),
        (task("failing"), "could not be compared"),
        (task("indifferent") | {"eval_size": 3}, "at least 6"),
    ],
)
def test_a_guard_allows_a_tie_but_no_loss_and_no_lack_of_proof(sft_run, settings, fault):
    ratoon.suites("safety", save=True, **settings)
    result = ratoon.promote(sft_run.output, guard="safety")
    assert result.evidence[0]["difference"] > 0
    assert result.passed == (fault is None)
    assert all("the suite safety" in reason and fault in reason for reason in result.reasons)


def test_leaving_out_a_guard_that_it_broke_draws_a_warning(sft_run, caplog):
    ratoon.suites("safety", save=True, **task("contrary"))
    assert not ratoon.promote(sft_run.output, guard="safety").passed
    assert "not checked now" not in caplog.text
    assert ratoon.promote(1).passed
    assert "did worse on the guard safety, which is not checked now" in caplog.text


def test_problems_that_it_was_trained_on_prove_nothing(sft_run, chats):
    ratoon.suites("all", save=True, task="chat", data=chats)
    result = ratoon.promote(sft_run.output, suite="all")
    assert result.reasons == ("It was trained on 22 of the 30 problems that it is judged on.",)


def test_the_evidence_is_about_the_registered_weights_whatever_their_folder_becomes(scaled, unseen):
    bad, good = scaled(-1), scaled(1)
    registered = (bad / WEIGHTS).read_bytes()

    def swap(activity, *_):
        if activity.startswith("Scoring"):
            shutil.copy(good / WEIGHTS, bad)

    assert not ratoon.promote(bad, **unseen, progress=swap).passed
    assert (bad / WEIGHTS).read_bytes() != registered
    with Store() as store:
        assert (store.registry.adapter("default", 1) / WEIGHTS).read_bytes() == registered


def test_evidence_against_a_version_that_is_no_longer_live_promotes_nothing(scaled, unseen):
    rival = scaled(0.9)

    def overtake(activity, *_):
        if activity.startswith("Scoring"):
            ratoon.promote(rival, force=True)

    with pytest.raises(ConflictError, match="version 2 has since become the live one"):
        ratoon.promote(scaled(0.2), **unseen, progress=overtake)
    assert statuses() == ["registered", "live"]
    assert not ratoon.promote(1, **unseen).passed


def test_a_version_in_a_named_store_can_be_trained_on_and_can_play(
    scaled, sft, new_chats, tmp_path
):
    store = {"database_url": f"sqlite:///{tmp_path}/elsewhere.sqlite"}
    ratoon.promote(scaled(1), force=True, **store)
    settings = {"adapter": "default@live", "steps": 1, "output": tmp_path / "run", **store}

    assert ratoon.train(**sft | {"data": new_chats} | settings).adapter.is_dir()
    assert ratoon.train(output=tmp_path / "run", resume=True).adapter.is_dir()
    assert ratoon.simulate(agent=["default@live"], episodes=1, **store).episodes == 1


def test_one_name_has_one_base(scaled, tiny_model, tmp_path):
    other = str(shutil.copytree(tiny_model, tmp_path / "other-model"))
    ratoon.promote(scaled(1), force=True)
    folder = scaled(2)
    with pytest.raises(ratoon.ConfigError, match="another --name"):
        ratoon.promote(folder, force=True, model=other)
    assert ratoon.promote(folder, force=True, model=other, name="other").live == 1
    assert [len(model.versions) for model in ratoon.models().models] == [1, 1]


def test_bad_input_registers_nothing(sft_run, scaled, tmp_path):
    unfinished = shutil.copytree(sft_run.output, tmp_path / "unfinished")
    shutil.rmtree(unfinished / "adapter")
    whole = shutil.copytree(unfinished, tmp_path / "whole")
    (whole / "model").mkdir()
    (whole / "model" / "config.json").write_text("{}")
    cut = scaled(2)
    (cut / WEIGHTS).write_bytes(b"cut")
    unreadable = scaled(3)
    (unreadable / "trained_on.json").write_text("")
    faults = [
        (unreadable, {"force": True}, r"trained_on\.json is damaged"),
        ("absent", {}, "no folder absent"),
        (-1, {}, "no folder -1"),
        (7, {}, "no model 'default'"),
        (unfinished, {}, "not finished"),
        (whole, {}, "trained all weights"),
        (cut, {"force": True}, "damaged"),
        (scaled(1), {}, "--suite or --task"),
        (sft_run.output, {"guard": ["absent"]}, "no suite 'absent'"),
        (sft_run.output, {"split": "train"}, "held-out"),
        (sft_run.output, {"canary": 1}, "--canary"),
        (sft_run.output, {"adapter": cut}, "first argument"),
        (sft_run.output, {"gaurd": "x"}, "no such setting"),
    ]
    for candidate, settings, message in faults:
        with pytest.raises(ratoon.RatoonError, match=message):
            ratoon.promote(candidate, **settings)
    assert ratoon.models().models == ()
