"""Replies as each family's models write them, which is not always as their templates do."""

FIELDS = {
    "city": {"enum": ["Oslo", "Rome"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 3},
}
SKY = {
    "type": "function",
    "function": {
        "name": "sky",
        "parameters": {
            "type": "object",
            "properties": FIELDS,
            "required": [*FIELDS],
            "additionalProperties": False,
        },
    },
}
ARGUMENTS = {"city": "Oslo", "days": 2}
_JSON = '{"city": "Oslo", "days": 2}'
_TAGGED = f'<tool_call>\n{{"name": "sky", "arguments": {_JSON}}}\n</tool_call>'

_QWEN3 = ("<think>\n{}\n</think>\n\n", _TAGGED)
_MISTRAL = ("[THINK]{}[/THINK]", f"[TOOL_CALLS]sky[ARGS]{_JSON}")
WRITTEN = {
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3,
    "qwen3_5": (
        "{}\n</think>\n\n",
        "<tool_call>\n<function=sky>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "llama3": ("<think>{}</think>", f'<|python_tag|>{{"name": "sky", "parameters": {_JSON}}}'),
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL,
    "lfm2": ("<think>{}</think>", '<|tool_call_start|>[sky(city="Oslo", days=2)]<|tool_call_end|>'),
    "gpt_oss": (
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{_JSON}",
    ),
    "gemma4": (
        "<|channel>thought\n{}<channel|>",
        '<|tool_call>call:sky{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    ),
    "deepseek_r1_distill": ("{}\n</think>\n\n", _TAGGED),
}
"""For each family, the form of its reasoning, and a call of `SKY` with `ARGUMENTS`."""
