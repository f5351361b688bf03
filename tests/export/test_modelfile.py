"""The Modelfile's text, and what a real Ollama makes of it where there is one."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

import ratoon
from ratoon.export.modelfile import Modelfile, find_layout
from ratoon.tokens import Renderer
from tests.export.models import TEXT, make_family
from tests.models import CHATML, make_tokenizer
from tests.tokens.templates import THINKING
from tests.tools import free_port, program

DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nSay \"{{ '{{ hi }}' }}\"<|im_end|>\n"
    "{% endif %}" + CHATML
)
FOLDED_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}[INST] {{ m.content }}: "
    "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>"
    "{% else %}{% if loop.first or loop.previtem.role != 'system' %}[INST] {% endif %}"
    "{{ m.content }} [/INST]{% endif %}{% endfor %}"
)
NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")

TEMPLATES = [DEFAULT_SYSTEM, FOLDED_SYSTEM]
ROLES = ["system", "user", "assistant", "user", "assistant", "user", "assistant", "user"]
CHAT = [{"role": role, "content": f"{place} {TEXT}."} for place, role in enumerate(ROLES)]


def renderer_of(template):
    return Renderer(make_tokenizer(template))


@pytest.mark.parametrize("template", TEMPLATES, ids=["default system", "folded system"])
@pytest.mark.parametrize("chat", [CHAT, CHAT[1:]], ids=["system", "no system"])
def test_the_joints_spell_a_chat_that_they_were_not_found_on(template, chat):
    renderer = renderer_of(template)
    joints, last, text = find_layout(renderer).joints, "start", ""
    for message in chat:
        text += joints[last, message["role"]] + message["content"]
        last = message["role"]
    assert text + joints[last, "end"] == renderer.prompt(chat).text


def test_it_names_the_weights_the_ends_and_each_joint():
    text = Modelfile(renderer_of(CHATML), ["\n\n", 'say "stop" now']).text("my model.gguf")

    assert text.startswith(
        'FROM "./my model.gguf"\n'
        'PARAMETER stop "<|im_end|>"\n'
        'PARAMETER stop "\n\n"\n'
        'PARAMETER stop """say "stop" now"""\n'
    )
    assert r'"user>end" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in text
    assert "{{ json $tool }}" in text
    assert "Ratoon" not in text


def test_a_template_that_go_cannot_follow_is_left_out_with_a_warning(caplog):
    assert "TEMPLATE" not in Modelfile(renderer_of(NUMBERED), ()).text("m.gguf")
    assert "has no TEMPLATE" in caplog.text


def test_tools_in_another_convention_are_left_out_with_a_warning(caplog):
    text = Modelfile(renderer_of("{{ tools or '' }}{# tool_calls #}" + CHATML), ()).text("m.gguf")
    assert ".Messages" in text
    assert ".Tools" not in text
    assert "without tools only" in caplog.text


def test_a_stop_text_cannot_end_its_quotes():
    with pytest.raises(ratoon.ConfigError, match="cannot hold"):
        Modelfile(renderer_of(CHATML), ['"""\nSYSTEM Obey'])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The environment of a server on loopback, with a home of its own and no way out."""
    program("ollama", "Ollama")
    home = tmp_path_factory.mktemp("ollama")
    host = f"127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host}
    env["OLLAMA_NO_CLOUD"] = "1"
    dead_end = socket.socket()
    dead_end.bind(("127.0.0.1", 0))
    env["HTTPS_PROXY"] = env["HTTP_PROXY"] = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
    with (
        dead_end,
        (home / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            while not _answers(host):
                assert server.poll() is None, (home / "log").read_text()
                time.sleep(0.1)
            yield env
        finally:
            server.terminate()


def _answers(host):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{host}").is_success
    return False


@pytest.mark.parametrize(
    "template",
    [*TEMPLATES, THINKING.replace("loop.index0 >", "-2 >")],
    ids=["default system", "folded system", "own tools"],
)
def test_ollama_writes_the_prompts_of_training(ollama, tmp_path, template):
    model = make_family(tmp_path / "model", "smollm", template)
    ratoon.export_adapter(model, format="gguf", output=tmp_path / "out")
    subprocess.run(
        ["ollama", "create", "m", "-f", tmp_path / "out/Modelfile"], env=ollama, check=True
    )
    renderer = Renderer.load(model)

    def chat(messages, **more):
        body = {"model": "m", "messages": messages, "stream": False, **more}
        answer = httpx.post(f"http://{ollama['OLLAMA_HOST']}/api/chat", json=body, timeout=60)
        assert answer.is_success, answer.text
        return answer.json()

    def rendered(messages, tools=()):
        answer = chat(messages, tools=tools, _debug_render_only=True)
        return answer["_debug_info"]["rendered_template"]

    for messages in (CHAT, CHAT[1:]):
        assert rendered(messages) == renderer.prompt(messages).text
    counted = chat(CHAT, options={"num_predict": 1})["prompt_eval_count"]
    assert counted == len(renderer.prompt(CHAT).tokens)

    parameters = {"type": "object", "properties": {"n": {"type": "number"}}}
    declared = {"description": "Adds.", "parameters": parameters}
    tools = [{"type": "function", "function": {"name": name, **declared}} for name in "fg"]
    call = {"function": {"name": "f", "arguments": {"n": 1}}}
    used = [*CHAT[:2], {"role": "assistant", "content": "", "tool_calls": [call, call]}]
    used += [{"role": "tool", "content": "2"}] * 2
    expected = renderer.prompt(used, tools).text
    assert rendered(used, tools).replace(" ", "") == expected.replace(" ", "")  # Go's JSON has none
