from statistics import fmean

import pytest

import ratoon
from ratoon.core.errors import ConfigError, ServiceError
from ratoon.rollout import player
from tests.bridges import Earlier, Handler, mock_server, own_server
from tests.runs import contents, metrics, weights

TOKEN = "s3cret-t0ken"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(player, "PATIENCE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def settings(tiny_model):
    return {
        "task": "trading",
        "model": tiny_model,
        "backend": "cpu",
        "precision": "float32",
        "steps": 3,
        "batch_size": 1,
        "group_size": 4,
        "eval_size": 2,
        "validate_every": 0,
    }


class Plain(Earlier):
    """Its prompts fit a tiny model."""

    def scenario(self, npc):
        return super().scenario(npc) | {"socialContext": {}}


@pytest.fixture(scope="module")
def mocked(settings):
    return settings | {"bridge_ticks": 1, "bridge_timeout": 2}


@pytest.fixture(scope="module")
def unbroken(mocked, tmp_path_factory):
    with mock_server(Plain(drift=0.1)) as url:
        return ratoon.train(**mocked, bridge_url=url, output=tmp_path_factory.mktemp("b") / "run")


def test_a_run_through_our_server_trains_and_saves_no_token(settings, run, monkeypatch):
    with own_server(token=TOKEN) as url:
        monkeypatch.setenv("SIMULATION_BRIDGE_TOKEN", TOKEN)
        monkeypatch.setenv("SIMULATION_BRIDGE_URL", url)
        result = ratoon.train(**settings, bridge=True, output=run)
        again = ratoon.evaluate(
            task="trading", bridge=True, adapter=result.adapter, eval_size=2, precision="float32"
        )
    assert metrics(run)[-1]["train/successful_steps"] > 0
    assert again.score == pytest.approx(result.summary()["after"])
    assert not any(TOKEN.encode() in content for content in contents(run).values())


def test_a_model_learns_which_side_pays(mocked, run):
    longer = mocked | {"steps": 8, "group_size": 8, "lr": 0.03, "bridge_timeout": 60}
    with mock_server(Plain(drift=1.0)) as url:
        ratoon.train(**longer, bridge_url=url, output=run)
    rewards = [line["avg_score"] for line in metrics(run)]
    assert fmean(rewards[-2:]) > max(fmean(rewards[:2]), 0) + 0.2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Handler.hang, "did not answer POST /tick within 2 s"),
        (lambda handler: (handler.server.bridge.restart(), handler.behave()), "has restarted"),
        (lambda handler: handler.send(200, b"<html>"), "nonsense"),
    ],
)
def test_a_failing_bridge_leaves_a_checkpoint_to_resume_from(mocked, unbroken, run, fault, message):
    bridge = Plain(drift=0.1)
    third_step = mocked["eval_size"] + 3
    bridge.faults["/tick"] = lambda handler: (
        fault if len(bridge.sent("/tick")) == third_step else Handler.behave
    )(handler)
    with mock_server(bridge) as url:
        with pytest.raises(ServiceError, match=f"(?s){message}.*Step 2 has a checkpoint.*--resume"):
            ratoon.train(**mocked, bridge_url=url, output=run)
        ratoon.train(output=run, resume=True)
    assert [line["step"] for line in metrics(run)] == [1, 2, 3]
    assert metrics(run)[-1]["train/successful_steps"] > 0
    assert weights(run) == weights(unbroken.output)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bridge_url": None, "bridge_ticks": 2}, "for --task trading --bridge"),
        ({"difficulty": "hard"}, "--difficulty does not apply"),
        ({"archetype": "degen"}, "--archetype does not apply"),
        ({"profit": "expected"}, "--profit does not apply"),
        ({"method": "sft+grpo"}, "no demonstrations"),
        ({"task": "should-respond"}, "--bridge-url does not apply"),
    ],
)
def test_a_setting_without_effect_is_refused_before_any_request(settings, given, message):
    with mock_server(bridge := Earlier()) as url, pytest.raises(ConfigError, match=message):
        ratoon.dry_run(**settings | {"bridge_url": url} | given)
    assert not bridge.requests
