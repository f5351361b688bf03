"""Bad requests, other sites' pages, and the key."""

import json

import httpx
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ratoon
from ratoon.formats.chat_requests import MAX_SCHEMA_CHARS
from ratoon.web.server import MAX_BODY_BYTES, MAX_DEPTH
from tests.bridges import own_server
from tests.serve.support import CHAT, WEATHER, ask, parroting, said
from tests.serving import connected

JSON = {"Content-Type": "application/json"}
HELLO = {"messages": said("Hi")}
HUGE = {"schema": {"title": "x" * MAX_SCHEMA_CHARS}}
FOREIGN = [
    {"Origin": "https://other.example"},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "null"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    {"Host": "rebound.example"},
    {"Host": "localhost.rebound.example:80", "Origin": "http://localhost.rebound.example:80"},
]


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["param"]


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "boss", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": said([{"type": "image_url", "image_url": {}}])}, "messages[0].content"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stop": [""]}, "stop[0]"),
        ({"stream": "no"}, "stream"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "tools": [WEATHER]}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": HUGE}}, "response_format"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"logprobs": True}, "logprobs"),
        ({"adapter": "runs/first/adapter"}, "adapter"),
        ({"user": "u" * 257}, "user"),
        ({"metadata": {"episode": 5}}, "metadata.episode"),
        ({"metadata": {"episode": "e"}, "n": 2}, "n"),
    ],
)
def test_a_bad_parameter_is_named(served, fields, param):
    assert refusal(served.http.post(CHAT, json=HELLO | fields)) == (400, param)


def test_parameters_that_change_nothing_are_taken(served):
    ask(served, presence_penalty=0, logprobs=False, logit_bias={}, tools=None, stop=None, user="")
    hints = {"reasoning_effort": "low", "verbosity": "low", "service_tier": "auto", "store": True}
    ask(served, presence_penalty=0.7, frequency_penalty=0.7, max_tokens=8192, **hints)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"n":1,"n":2}'])
def test_a_body_that_is_no_json_object_is_refused(served, body):
    assert refusal(served.http.post(CHAT, content=body, headers=JSON)) == (400, None)


def test_a_body_is_taken_up_to_its_limits(served):
    body = json.dumps(HELLO).encode().ljust(MAX_BODY_BYTES)
    assert served.http.post(CHAT, content=body, headers=JSON).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert refusal(served.http.post(CHAT, content=content, headers=JSON)) == (413, None)
    assert served.http.post(CHAT, json=HELLO | {"metadata": nested(MAX_DEPTH - 1)}).is_success
    deeper = served.http.post(CHAT, json=HELLO | {"metadata": nested(MAX_DEPTH)})
    assert refusal(deeper) == (400, None)


_WORDS = st.sampled_from(["type", "function", "name", "role", "content", "user", "text", "auto"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)
_NAMES = "messages tools tool_choice response_format stop n seed stream_options metadata top_p"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.dictionaries(st.sampled_from(_NAMES.split()), _VALUES, min_size=1, max_size=2))
def test_no_request_makes_the_server_fail(served, fields):
    response = served.http.post(CHAT, content=json.dumps(HELLO | fields), headers=JSON)
    assert response.status_code in (200, 400)


def test_a_request_cannot_name_weights_to_load(served, tiny_models):
    with pytest.raises(openai.NotFoundError, match="This server's is 'default'") as missing:
        ask(served, model=tiny_models("gpt2"))
    assert missing.value.code == "model_not_found"


def test_other_routes_and_methods_get_errors_of_the_same_shape(served):
    assert refusal(served.http.post("/v1/embeddings", json={})) == (404, None)
    assert refusal(served.http.get(CHAT)) == (405, None)


@pytest.mark.parametrize("headers", FOREIGN)
def test_a_page_of_another_site_is_turned_away(served, parrot, headers):
    asked = len(parrot.prompts)
    assert refusal(served.http.post(CHAT, json=HELLO, headers=headers)) == (403, None)
    for method, path in [("GET", "/v1/status"), ("GET", "/dashboard/"), ("OPTIONS", CHAT)]:
        response = served.http.request(method, path, headers=headers)
        assert response.status_code == 403
        assert "Access-Control-Allow-Origin" not in response.headers
    assert len(parrot.prompts) == asked


def test_the_bridge_turns_it_away_too():
    with own_server() as url, httpx.Client(base_url=url, trust_env=False) as http:
        assert {http.post("/init", headers=headers).status_code for headers in FOREIGN} == {403}


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", None])
def test_what_a_form_can_send_is_refused(served, kind):
    headers = {"Content-Type": kind} if kind else {}
    for path in (CHAT, "/v1/rewards"):
        response = served.http.post(path, content=json.dumps(HELLO), headers=headers)
        assert refusal(response) == (415, None)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:9", "Origin": "http://localhost:9", "Sec-Fetch-Site": "same-origin"},
        {"Host": "[::1]:9", "Sec-Fetch-Site": "none"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_the_user_reaches_the_dashboard_by_its_address_or_by_a_link(served, headers):
    assert served.http.get("/", headers=headers).headers["Location"] == "/dashboard/"
    assert served.http.get("/dashboard/", headers=headers).status_code == 200


def test_a_key_guards_everything_but_health(tiny_model, store_url, monkeypatch):
    monkeypatch.setenv("RATOON_API_KEY", "s3cret")
    with parroting(tiny_model, database_url=store_url, key="s3cret") as (served, _):
        ask(served, extra_headers={"Host": "behind-a-reverse-proxy.example"})
        for key in (None, "s3cre", "s3crett"):
            with connected(served.url, key) as stranger:
                with pytest.raises(openai.AuthenticationError):
                    ask(stranger)
                for path in ("/v1/models", "/v1/status", "/v1/rewards", "/", "/dashboard/models"):
                    assert stranger.http.get(path).status_code == 401
        with connected(served.url) as browser:
            assert browser.http.get("/health").status_code == 200
            assert browser.http.get("/dashboard/").headers["WWW-Authenticate"].startswith("Basic")
            assert browser.http.get("/dashboard/", auth=("me", "s3cret")).status_code == 200
            assert browser.http.get("/dashboard/", auth=("s3cret", "no")).status_code == 401
            assert browser.http.post(CHAT, json=HELLO, auth=("me", "s3cret")).status_code == 401


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"host": "0.0.0.0"}, "set RATOON_API_KEY"),
        ({"host": "::"}, "set RATOON_API_KEY"),
        ({"canary_model": "b"}, "needs --upstream"),
        ({"canary_share": 0.5}, "needs --canary-model"),
        ({"upstream": "http://127.0.0.1/v1", "temperature": 0}, "--temperature has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_it_listens(given, problem, monkeypatch):
    monkeypatch.delenv("RATOON_API_KEY", raising=False)
    monkeypatch.delattr("ratoon.commands.serve.listen")
    with pytest.raises(ratoon.ConfigError, match=problem):
        ratoon.serve_model(**given)
