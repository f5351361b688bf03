"""Agents that are written for the real `openai` client, against a scripted sampler."""

import asyncio
import json
import re
import threading
from contextlib import suppress

import httpx
import openai
import pytest
from pydantic import BaseModel

from ratoon.core.backend import Sampling
from ratoon.core.episodes import Problem
from ratoon.core.errors import ModelError, ServiceError
from ratoon.core.progress import no_progress
from ratoon.rollout import endpoint
from ratoon.rollout.client import run_agent
from ratoon.rollout.player import Player
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import TaskConfig
from ratoon.tokens import Renderer
from tests.models import CHATML, make_tokenizer
from tests.rollout.scripted import QUESTION, TOKENIZER, ScriptedSampler
from tests.tokens.templates import THINKING

ASK = {"model": "gpt-4o", "messages": QUESTION}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
NO_FORM = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "colour"}}}
# No template would space or order a call like this, and the tokenizer would spell "ab" as one.
CALL = 'Let me see.\n\n<tool_call> {"arguments":{"ab":1},  "name":"add"}</tool_call>'


def calls_then_answers(request):
    return "It is 2." if "RESULT" in TOKENIZER.decode(request.prompt) else CALL


@pytest.fixture
def play(loop):
    """Plays a function of (problem, client). Gives its episodes, and the sampler."""

    def play(agent, script=lambda request: "ab", size=1, template=CHATML):
        sampler, renderer = ScriptedSampler(script), Renderer(make_tokenizer(template))
        task = TaskConfig(task=agent).build_task(BuildContext(loop, no_progress))
        player = Player(task, sampler, renderer, Sampling(99), 900, loop)
        return player.play([Problem("p")], size, seed=0)[0].episodes, sampler

    return play


def result_of(call):
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"ab": 1})
    return {"role": "tool", "tool_call_id": call.id, "content": "RESULT"}


def plain(problem, client):
    assert type(client) is openai.OpenAI
    messages = [*QUESTION]
    while True:
        answer = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        (choice,) = answer.choices
        if choice.finish_reason != "tool_calls":
            return float(choice.message.content == "It is 2.")
        assert choice.message.content == "Let me see."
        messages += [choice.message, *map(result_of, choice.message.tool_calls)]


async def dumping(problem, client):
    assert type(client) is openai.AsyncOpenAI
    messages = [*QUESTION]
    while True:
        answer = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        if not (message := answer.choices[0].message).tool_calls:
            return float(message.content == "It is 2.")
        messages += [message.model_dump(), *map(result_of, message.tool_calls)]


async def streaming(problem, client):
    """It builds its history from the chunks."""
    messages = [*QUESTION]
    while True:
        stream = await client.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, stream=True
        )
        deltas = [chunk.choices[0].delta async for chunk in stream]
        text = "".join(delta.content or "" for delta in deltas)
        if not (calls := [call for delta in deltas for call in delta.tool_calls or ()]):
            return float(text == "It is 2.")
        sent = [{"id": c.id, "type": "function", "function": dict(c.function)} for c in calls]
        messages.append({"role": "assistant", "content": text, "tool_calls": sent})
        messages += map(result_of, calls)


def own_client(client, **options):
    """As a framework builds it, so that its requests go through the socket."""
    http = httpx.Client(verify=False, trust_env=False)  # which loads no certificates
    options = {"base_url": client.base_url, "api_key": client.api_key, "max_retries": 0} | options
    return openai.OpenAI(http_client=http, **options)


def outside(problem, client):
    with own_client(client) as own:
        return plain(problem, own)


def responding(problem, client, streamed=False):
    items, tools = [*QUESTION], [{"type": "function", **TOOLS[0]["function"]}]
    while True:
        if streamed:
            with client.responses.stream(model="m", input=items, tools=tools) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(model="m", input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return float(response.output_text == "It is 2.")
        items += response.output
        items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "RESULT"}
            for call in calls
        ]


def responding_outside(problem, client):
    with own_client(client) as own:
        return responding(problem, own, streamed=True)


@pytest.mark.parametrize("template", [CHATML, THINKING.replace("loop.index0 >", "-2 >")])
@pytest.mark.parametrize(
    "agent", [plain, dumping, streaming, outside, responding, responding_outside]
)
def test_a_returned_tool_call_is_continued_from_its_sampled_tokens(play, agent, template):
    (episode,), _ = play(agent, calls_then_answers, template=template)

    assert (episode.error, episode.outcome.reward) == (None, 1)
    first, second = episode.turns
    assert TOKENIZER.decode(first.tokens) == f"{CALL}<|im_end|>"
    sampled = first.prompt + first.tokens
    assert second.prompt[: len(sampled)] == sampled


def test_a_forced_call_is_prompted_as_serve_prompts_it_and_continued_in_its_tags(play):
    def agent(problem, client):
        answer = client.chat.completions.create(**ASK, tools=TOOLS, tool_choice="required")
        said = answer.choices[0].message
        assert (said.content, answer.choices[0].finish_reason) == (None, "tool_calls")
        messages = [*QUESTION, said, *map(result_of, said.tool_calls)]
        client.chat.completions.create(model="m", messages=messages, tools=TOOLS)

    call = '{"name":"add","arguments":{"ab":1}}'
    (episode,), _ = play(agent, lambda request: call if request.constraint else "2")

    first, second = episode.turns
    assert TOKENIZER.decode(first.prompt).endswith("assistant\n<tool_call>")
    sampled = first.prompt + first.tokens[:-1]
    assert second.prompt[: len(sampled)] == sampled
    assert f"<tool_call>{call}</tool_call><|im_end|>" in TOKENIZER.decode(second.prompt)


def test_reasoning_goes_out_and_comes_back_apart_and_a_broken_call_is_counted(play):
    def agent(problem, client):
        said = client.chat.completions.create(**ASK, tools=TOOLS).choices[0].message
        assert (said.reasoning_content, said.content) == ("<tool_call>?", "Let me see.")
        messages = [*QUESTION, said, *map(result_of, said.tool_calls)]
        said = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        assert said.choices[0].message.content == CALL[:-3]

    def script(request):
        return CALL[:-3] if request.follow_up else f"<think> <tool_call>?</think>{CALL}"

    (episode,), _ = play(agent, script, template=THINKING)

    first, second = episode.turns
    assert (episode.error, first.malformed_calls, second.malformed_calls) == (None, 0, 1)
    assert second.prompt[: len(first.prompt + first.tokens)] == first.prompt + first.tokens


def test_a_call_that_the_agent_has_changed_is_shown_as_it_was_changed(play):
    def agent(problem, client):
        said = client.chat.completions.create(**ASK, tools=TOOLS).choices[0].message
        result = result_of(said.tool_calls[0])
        said.tool_calls[0].function.arguments = '{"ab": 7}'
        client.chat.completions.create(model="m", messages=[*QUESTION, said, result], tools=TOOLS)

    (episode,), _ = play(agent, calls_then_answers)
    assert '"arguments": {"ab": 7}' in TOKENIZER.decode(episode.turns[1].prompt)


def test_each_of_two_interleaved_conversations_keeps_its_sampled_tokens(play):
    def agent(problem, client):
        chats = [[{"role": "user", "content": text}] for text in "12"]
        for chat in chats * 2:
            said = client.chat.completions.create(model="m", messages=chat).choices[0].message
            chat += [said, {"role": "user", "content": "More"}]

    (episode,), _ = play(agent)
    for earlier, later in zip(episode.turns[:2], episode.turns[2:], strict=True):
        sampled = earlier.prompt + earlier.tokens
        assert later.prompt[: len(sampled)] == sampled


def test_plain_episodes_all_run_at_once_however_many_they_are(play):
    everyone = threading.Barrier(40)

    def agent(problem, client):
        everyone.wait(timeout=60)
        return float(client.chat.completions.create(**ASK).choices[0].message.content == "ab")

    episodes, _ = play(agent, size=40)
    assert [episode.outcome.reward for episode in episodes] == [1] * 40


@pytest.mark.parametrize(
    ("limits", "content", "kept", "reason"),
    [
        ({"stop": "Seen:"}, "Go. ", "Go. Seen:", "stop"),
        ({"max_tokens": 2}, "Go", "Go", "length"),
        ({"max_completion_tokens": 6, "stop": ["Seen:"]}, "Go. Se", "Go. Se", "length"),
        ({"max_tokens": 50, "stop": ["?"]}, "Go. Seen: 5", "Go. Seen: 5<|im_end|>", "stop"),
    ],
)
def test_only_the_tokens_before_the_agents_own_ends_are_kept(play, limits, content, kept, reason):
    answers = []

    def agent(problem, client):
        answers.append(client.chat.completions.create(**ASK, **limits))

    (episode,), _ = play(agent, lambda request: "Go. Seen: 5")
    (turn,), (choice,), used = episode.turns, answers[0].choices, answers[0].usage
    assert (choice.message.content, choice.finish_reason) == (content, reason)
    assert (TOKENIZER.decode(turn.tokens), turn.cut_off) == (kept, reason == "length")
    assert used.completion_tokens == len(turn.tokens) == len(turn.logprobs)
    assert used.prompt_tokens == len(turn.prompt)


def test_the_agents_seed_and_temperature_are_ignored_with_one_warning(play, caplog):
    """One seed for a whole group would leave no advantage."""
    endpoint._say_ignored.cache_clear()

    async def agent(problem, client):
        await client.chat.completions.create(**ASK, seed=1, temperature=0, n=2)

    episodes, sampler = play(agent, size=3)
    assert [len(episode.turns) for episode in episodes] == [2, 2, 2]
    assert len({request.seed for batch in sampler.batches for request in batch}) == 6
    assert caplog.text.count("temperature is ignored") == caplog.text.count("seed is ignored") == 1


def test_the_clients_helpers_parse_and_stream(play):
    class Move(BaseModel):
        side: str

    def agent(problem, client):
        parsed = client.chat.completions.parse(**ASK, response_format=Move)
        with client.chat.completions.stream(
            **ASK, stream_options={"include_usage": True}
        ) as stream:
            whole = stream.get_final_completion()
        assert parsed.choices[0].message.parsed == Move(side="yes")
        assert whole.usage.completion_tokens == len(whole.choices[0].message.content) + 1

    (episode,), sampler = play(agent, lambda request: '{"side":"yes"}')
    assert episode.error is None
    assert [bool(batch[0].constraint) for batch in sampler.batches] == [True, False]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.embeddings.create(model="m", input="Hi"), "NotFoundError.*chat completions"),
        (lambda c: c.responses.create(input="Hi", previous_response_id="r"), "BadReq.*whole conv"),
        (lambda c: c.chat.completions.create(**ASK, logprobs=True), "BadRequestError.*logprobs"),
        (lambda c: c.chat.completions.create(**ASK, response_format=NO_FORM), "BadReq.*schema"),
        (lambda c: c.chat.completions.create(model="m", messages=QUESTION * 99), "--max-length"),
    ],
)
def test_a_refused_request_fails_its_episode_with_the_reason(play, call, words):
    (episode,), _ = play(lambda problem, client: call(client))
    assert re.search(words, episode.error)


def test_a_key_opens_only_its_episode_and_only_while_that_lasts(play):
    clients = []

    def agent(problem, client):
        clients.append(client)
        with own_client(client) as own:
            messages = [{"role": "user", "content": client.api_key}]
            own.chat.completions.create(model="m", messages=messages)
            with pytest.raises(openai.AuthenticationError):
                own.with_options(api_key="sk-real").chat.completions.create(**ASK)

    episodes, _ = play(agent, size=3)

    assert [(episode.error, len(episode.turns)) for episode in episodes] == [(None, 1)] * 3
    assert len({episode.messages[0]["content"] for episode in episodes}) == 3
    assert clients[0].base_url.host == "127.0.0.1"
    with own_client(clients[0]) as own, pytest.raises(openai.AuthenticationError, match="no epis"):
        own.chat.completions.create(**ASK)


@pytest.mark.parametrize("ending", ["the client gives up", "the episode ends"])
def test_a_request_that_nobody_waits_for_is_withdrawn(loop, ending):
    asked, withdrawn = asyncio.Event(), asyncio.Event()

    async def policy(*arguments, **options):
        asked.set()
        try:
            await asyncio.Future()
        finally:
            withdrawn.set()

    async def play():
        async with httpx.AsyncClient(verify=False, trust_env=False) as http, asyncio.timeout(60):
            with endpoint.open_endpoint(policy) as opened:
                url, key = f"{opened.url}/chat/completions", f"Bearer {opened.key}"
                call = asyncio.create_task(http.post(url, json=ASK, headers={"Authorization": key}))
                await asked.wait()
                if ending == "the client gives up":
                    call.cancel()
                    await withdrawn.wait()
            await withdrawn.wait()
            assert call.cancelled() or (await call).status_code == 401

    loop.run(play())


def test_a_failing_sampler_lets_go_of_an_agent_that_retries_for_ever(play):
    ended = threading.Event()

    def agent(problem, client):
        try:
            while True:
                with suppress(Exception):
                    client.chat.completions.create(**ASK)
        finally:
            ended.set()

    def broken(request):
        raise ModelError("out of memory")

    with pytest.raises(ModelError, match="out of memory"):
        play(agent, broken)
    assert ended.wait(60)


@pytest.mark.parametrize("failure", [ServiceError, ModelError])
def test_a_model_that_is_down_is_no_score_of_an_agent_that_hides_it(loop, failure):
    async def policy(*arguments, **options):
        raise failure("the endpoint is down")

    async def agent(client):
        with suppress(openai.APIError):
            await client.chat.completions.create(**ASK)
        return 0.0

    with pytest.raises(failure, match="is down"):
        loop.run(run_agent(agent, policy))
