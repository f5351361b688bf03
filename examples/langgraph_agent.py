"""A LangGraph agent, which builds a client of its own from the episode's URL and key.

pip install langgraph langchain-openai
ratoon train --task examples/langgraph_agent.py:weather --max-tokens 24 --steps 12 \
    --eval-size 40 --reward-range 0 1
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
    caller = model.bind_tools(tools, tool_choice="required")
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("call", lambda state: {"messages": caller.invoke(state["messages"])}),
            ("tools", ToolNode(tools)),
            ("answer", lambda state: {"messages": model.invoke(state["messages"])}),
        ]
    )
    return graph.add_edge(START, "call").compile()


def weather(problem, client):
    """The reward is 1 if the answer's first figure is the city's temperature."""
    draw = random.Random(problem.seed)
    degrees = dict(zip(get_args(City), draw.sample(range(40), 4), strict=True))
    asked = draw.choice(get_args(City))

    @tool
    def temperature(city: City) -> str:
        """Get a city's temperature."""
        return f"{degrees[city]} degrees"

    model = ChatOpenAI(model="any", base_url=str(client.base_url), api_key=client.api_key)
    state = build_graph(model, [temperature]).invoke({"messages": f"How warm is {asked}?"})
    return float(re.findall(r"\d+", state["messages"][-1].text)[:1] == [str(degrees[asked])])
