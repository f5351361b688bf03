"""An agent whose tools are an MCP server's. `mcp.Client` also takes a server's URL or command.

pip install 'mcp>=2'
ratoon train --task examples/mcp_agent.py:calculate --max-tokens 32 --steps 12 --eval-size 40 \
    --reward-range 0 1
"""

import json
import random
from typing import Annotated

from mcp import Client
from mcp.server import MCPServer
from pydantic import Field

server = MCPServer("calculator", log_level="WARNING")
Number = Annotated[int, Field(ge=0, le=99)]


@server.tool()
def add(a: Number, b: Number) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def multiply(a: Number, b: Number) -> int:
    """Multiply two numbers."""
    return a * b


def as_function(tool):
    """An MCP tool, as OpenAI's API takes it."""
    schema = tool.input_schema | {"additionalProperties": False}
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


async def calculate(problem, client):
    """The reward is 1 if the model's call gives the right result."""
    draw = random.Random(problem.seed)
    a, b = draw.sample(range(10, 100), 2)
    word, right = draw.choice([("plus", a + b), ("times", a * b)])
    async with Client(server) as calculator:
        answer = await client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": f"What is {a} {word} {b}?"}],
            tools=[as_function(tool) for tool in (await calculator.list_tools()).tools],
            tool_choice="required",
        )
        (call,) = answer.choices[0].message.tool_calls
        result = await calculator.call_tool(call.function.name, json.loads(call.function.arguments))
    return float(result.content[0].text == str(right))
