"""A verifiers harness that chats and calls a task's tools in this process.

It does the work of their ``null`` harness, which starts a Python process for every turn.
"""

import json
import sys
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from ratoon.core.errors import TaskError

# verifiers finds a harness in the `__all__` of the top-level module that its id names.
__all__ = ["CHAT", "ChatHarness"]
CHAT = vf.HarnessConfig(id="ratoon_chat")
sys.modules[CHAT.id] = sys.modules[__name__]


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        """Go on until the model calls no tool. A stop condition makes the endpoint refuse."""
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt)
        timeout = self.config.tool_timeout
        specs = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout()
        )
        async with http, AsyncExitStack() as stack:
            tools, routes, servers = await connect_mcp({"mcpServers": specs}, stack)

            async def result(call: dict[str, Any]) -> Any:
                name = call["function"]["name"]
                arguments = json.loads(call["function"]["arguments"])  # malformed calls stay text
                if tool_interception_url:
                    asked = {"tool_call_id": call["id"], "name": name, "arguments": arguments}
                    decision = await _post(http, tool_interception_url, asked)
                    if decision["action"] == "stop":
                        raise TaskError(decision["reason"])
                    if decision["action"] == "deny":
                        return decision["message"]
                content = f"There is no tool called {name}."
                if name in routes:
                    content = await call_mcp(servers, routes, name, arguments)
                return {
                    "role": "tool",
                    "tool_call_id": call["id"],
                    "name": name,
                    "content": content,
                }

            request = {"model": ctx.model, "messages": messages} | (
                {"tools": tools} if tools else {}
            )
            while True:
                completion = await _post(http, f"{endpoint}/chat/completions", request)
                messages.append(reply := completion["choices"][0]["message"])
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                messages += [bound_tool_message(await result(call)) for call in reply["tool_calls"]]


async def _post(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    async with http.post(url, json=body) as response:
        if not response.ok:
            raise TaskError(await response.text())
        return await response.json()
