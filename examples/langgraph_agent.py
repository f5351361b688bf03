"""A LangGraph agent, which builds a client of its own from the episode's URL and key.

pip install langgraph langchain-openai
ratoon train --task examples/langgraph_agent.py:weather --max-tokens 24 --steps 12 --lr 1e-3 \
    --optimizer muon --eval-size 40 --reward-range 0 1

This short run tries the wiring. It gave no measurable gain on SmolLM2-135M.
"""

import random
import re
from typing import Literal, get_args

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

City = Literal["Cairo", "Lima", "Oslo", "Tokyo"]


def build_graph(model, tools):
    """The agent, which knows nothing of Ratoon: it calls a tool, and then answers."""
    caller = model.bind_tools(tools, tool_choice="required", strict=True)
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("call", lambda state: {"messages": caller.invoke(state["messages"])}),
            ("tools", ToolNode(tools)),
            ("answer", lambda state: {"messages": model.invoke(state["messages"])}),
        ]
    )
    return graph.add_edge(START, "call").compile()


def weather(problem, client):
    """The reward is 1 if the answer's first figure is the right city's temperature."""
    draw = random.Random(problem.seed)
    degrees = dict(zip(get_args(City), draw.sample(range(40), 4), strict=True))
    origin, goal = draw.sample(get_args(City), 2)
    verb, asked = draw.choice([("start", origin), ("land", goal)])
    question = f"I fly from {origin} to {goal}. How warm is it where I {verb}?"

    @tool
    def temperature(city: City) -> str:
        """Get a city's temperature."""
        return f"{degrees[city]} degrees"

    model = ChatOpenAI(model="any", base_url=str(client.base_url), api_key=client.api_key)
    state = build_graph(model, [temperature]).invoke({"messages": question})
    return float(re.findall(r"\d+", state["messages"][-1].text)[:1] == [str(degrees[asked])])
