"""Small logs of each shape that no published package writes."""

import json

NOW = 1767258300000


def step(number=0, **fields):
    call = {"systemPrompt": "Trade.", "userPrompt": "Move?", "response": '{"action":"wait"}'}
    return {
        "stepNumber": number,
        "timestamp": NOW + number,
        "environmentState": {"agentBalance": 100, "agentPnL": 0},
        "llmCalls": [call | {"purpose": "action", "latencyMs": 1.5}],
        "action": {"actionType": "hold", "parameters": {}, "success": True, "result": None},
        "reward": 0.5,
    } | fields


def episode(name="t1", steps=None, **fields):
    return {
        "trajectoryId": name,
        "agentId": f"agent-{name}",
        "windowId": "w1",
        "startTime": "2026-01-01T09:05:00.000Z",
        "totalReward": 0.5,
        "finalPnL": 4.5,
        "stepsJson": json.dumps([step()] if steps is None else steps),
        "metricsJson": '{"finalBalance": 104.5}',
        "metadataJson": '{"gameKnowledge": {"actualOutcomes": {"rain": true}}}',
    } | fields


def native(name, step_index, call_index=0, **fields):
    return {
        "format": "eliza_native_v1",
        "request": {"prompt": f"{name} {step_index} {call_index}"},
        "response": {"text": "Hold."},
        "trajectoryId": name,
        "stepIndex": step_index,
        "callIndex": call_index,
    } | fields


def sample(name, purpose, call_index):
    return {
        "trajectory_id": name,
        "step_number": 3,
        "call_index": call_index,
        "system_prompt": "Trade.",
        "user_prompt": "Move?",
        "response": purpose,
        "purpose": purpose,
        "action_type": "buy",
        "action_success": True,
        "trajectory_score": 0.8,
        "step_reward": 0.1,
    }


SCORED = {
    "trajectoryId": "s1",
    "metadata": {"task": "2+2?"},
    "steps": [{"action": {"actionType": "text_response", "parameters": {"text": "4"}}}],
    "score": 0.9,
    "isScored": True,
}

TOOL_USE = native(
    "n1",
    0,
    request={
        "system": "Use tools.",
        "tools": {"price": {"description": "Look up.", "inputSchema": {"type": "object"}}},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Price?"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool-call", "toolCallId": "c1", "toolName": "price"}],
            },
            {
                "role": "tool",
                "content": [
                    {
                        "type": "tool-result",
                        "toolCallId": "c1",
                        "output": {"type": "json", "value": {"yes": 40}},
                    }
                ],
            },
        ],
    },
    response={"toolCalls": [{"toolCallId": "c2", "toolName": "price", "input": {"of": "no"}}]},
)
