"""A phone assistant, written for the `openai` client: it looks a person up, and then dials.

ratoon train --task examples/tool_agent.py:phone --steps 20 --lr 1e-3 --optimizer muon
"""

import json
import random

NAMES = ["Ada", "Ben", "Carl", "Dora", "Emma", "Frank"]
NUMBER = {"type": "integer", "minimum": 0, "maximum": 999}


def tool(name, **fields):
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    function = {"name": name, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function}


TOOLS = [tool("lookup", person={"enum": NAMES}), tool("dial", number=NUMBER)]


async def phone(problem, client):
    """The right lookup earns 0.2, dialling after it 0.4, and dialling what it found 1."""
    draw = random.Random(problem.seed)
    book = dict(zip(NAMES, draw.sample(range(100, 1000), len(NAMES)), strict=True))
    person, reward = draw.choice(NAMES), 0.0
    messages = [{"role": "user", "content": f"Look up {person}, then dial the number."}]
    for _ in range(2):
        answer = await client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, tool_choice="required"
        )
        (call,) = answer.choices[0].message.tool_calls
        (argument,) = json.loads(call.function.arguments).values()
        if call.function.name == "dial":
            return 1.0 if reward and argument == book[person] else 2 * reward
        reward = 0.2 if argument == person else reward
        result = {"role": "tool", "tool_call_id": call.id, "content": str(book[argument])}
        messages += [answer.choices[0].message, result]
    return reward
