"""An agent for the `openai` client, trained on a tiny model with random weights."""

import pytest

import ratoon
from tests.runs import metrics

DOORS = [{"type": "function", "function": {"name": name}} for name in ("left", "right")]


def doors(problem, client):
    """It opens a door, hears what is behind it, and says a word."""
    messages = [{"role": "user", "content": f"Room {problem.seed % 100}"}]
    opened = client.chat.completions.create(
        model="gpt-4o", messages=messages, tools=DOORS, tool_choice="required"
    )
    (call,) = opened.choices[0].message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "A room."}
    messages += [opened.choices[0].message, result]
    for _ in client.chat.completions.create(
        model="o", messages=messages, max_tokens=1, stream=True
    ):
        pass
    return float(call.function.name == "right")


def test_an_agent_learns_which_tool_to_call(tiny_model, run):
    result = ratoon.train(
        task=doors,
        model=tiny_model,
        backend="cpu",
        precision="float32",
        output=run,
        steps=6,
        lr=0.01,
        max_tokens=36,
        batch_size=1,
        group_size=10,
        kl_weight=0,
        eval_temperature=1.0,
        eval_size=20,
        reward_range=(0, 1),
        validate_every=0,
    )

    assert result.before < 0.6
    assert result.after > 0.85
    assert result.summary()["verdict"] == "better"
    assert max(line["logprob_gap"] for line in metrics(run) if line.get("logprob_gap")) < 1e-4


def test_a_function_of_a_client_must_take_just_the_problem_beside_it(tiny_model):
    with pytest.raises(ratoon.ConfigError, match=r"a function of \(problem, client\)"):
        ratoon.evaluate(task=lambda problem, client, more: 0, model=tiny_model)
