"""The pages on calls and the routes that correct one, by HTTP and in a real browser."""

import json

import httpx
import pytest
from playwright.sync_api import expect

from ratoon.store.captures import Capture
from ratoon.store.store import Store
from tests.continual.watching import frozen_heap, one_round, settings_for  # noqa: F401
from tests.dashboard.browsers import launched
from tests.judges import endpoint
from tests.serving import eventually, serving

KEY = "s3cret"
SAVE = "/dashboard/call/correct"
MARKUP = "</textarea></pre><img src=/planted onerror=alert(1)>{{ 7 * 7 }}"
TOOLS = [{"type": "function", "function": {"name": "sow", "description": MARKUP}}]
FORGE = """([url, body]) => Promise.allSettled([
    fetch(url, {method: "POST", body, credentials: "include", mode: "no-cors"}),
    fetch(url, {method: "POST", body, credentials: "include",
                headers: {"Content-Type": "application/json"}}),
])"""


@pytest.fixture
def settings(tiny_model, tmp_path):
    return settings_for(tiny_model, tmp_path)


@pytest.fixture
def store(settings):
    with Store(settings["database_url"]) as store:
        yield store


@pytest.fixture
def served(settings, monkeypatch):
    monkeypatch.setenv("RATOON_API_KEY", KEY)
    where = {name: settings[name] for name in ("model", "database_url", "precision")}
    with serving(KEY, **where, temperature=0, max_tokens=4) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@pytest.fixture
def page(browser):
    faults, login = [], {"username": "me", "password": KEY}
    with browser.new_context(http_credentials=login, viewport={"width": 375, "height": 700}) as own:
        page = own.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append(dialog) or dialog.dismiss())
        yield page
    assert faults == []


def add(store, key, text="Hello", note=None, **more):
    messages, extra = [{"role": "user", "content": text}], {"ratoon": note or {}}
    store.captures.add(Capture(id=key, messages=messages, reply=text, extra=extra, **more))


def verdicts(store):
    return {one.call.id: one.verdict for one in store.corrections.current()}


def go(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_a_wrong_answer_is_found_corrected_and_learned(served, settings, page):
    def ask(text):
        messages = [{"role": "user", "content": text}]
        return served.client.chat.completions.create(model="default", messages=messages)

    for text in ("Name a colour", "Which crop comes next", "Which way"):
        assert ask(text).choices[0].message.content != "rye"

    page.goto(f"{served.url}/dashboard/calls")
    page.keyboard.press("/")
    page.keyboard.type("CROP which")
    go(page, "Enter")
    expect(page.locator(".calls li")).to_have_count(1)
    page.keyboard.press("j")
    go(page, "Enter")
    page.keyboard.press("e")
    page.keyboard.type("rye")
    page.evaluate("import('./live.js').then((live) => live.refresh())")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#right")).to_contain_text("rye")
    expect(page.get_by_label("The right answer")).to_have_value("rye")

    assert one_round(settings).state == "promoted"
    eventually(lambda: ask("Which way").system_fingerprint == "v1")
    assert ask("Which crop comes next").choices[0].message.content == "rye"
    assert ask("Name a colour").choices[0].message.content != "rye"


def test_the_queue_is_judged_from_the_keyboard_and_text_stays_text(served, store, page):
    proposed = {"role": "assistant", "content": MARKUP}
    disputed = {"agrees": False, "kind": MARKUP, "version": 1, "proposed": proposed}
    add(store, MARKUP, MARKUP, disputed, user=MARKUP, tools=TOOLS)
    add(store, "unsure", note={"confidence": 0.1})
    add(store, "sure", note={"confidence": 0.9})

    def is_inert_and_narrow():
        is_wide = page.evaluate("document.documentElement.scrollWidth > innerWidth")
        return not (is_wide or page.locator("main img").count())

    page.goto(f"{served.url}/dashboard/calls?show=queue")
    assert is_inert_and_narrow()
    page.keyboard.press("j")
    go(page, "Enter")
    assert is_inert_and_narrow()
    expect(page.get_by_label("The right answer")).to_have_value(MARKUP)
    page.get_by_label("Its tool calls").fill('[{"name": "reap"}]')
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("no tool 'reap'")
    page.keyboard.press("Escape")
    go(page, "b")
    page.keyboard.press("t")
    go(page, "g")
    assert verdicts(store) == {MARKUP: "bad", "unsure": "good"}
    exported = served.http.get("/dashboard/corrections.jsonl", params={"tests": True})
    assert (exported.json()["call_id"], exported.headers["Cache-Control"]) == ("unsure", "no-store")
    go(page, "p")
    page.keyboard.press("u")
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()
    assert verdicts(store) == {MARKUP: "bad"}

    for key in ("unsure", "sure"):  # the last call leads to the list
        go(page, "b")
        expect(page.locator("#judged")).to_contain_text("The last call is saved as bad.")
        assert is_inert_and_narrow()
        go(page, "u")
        assert f"id={key}&" in page.url
        assert key not in verdicts(store)
        go(page, "g")


def test_an_answer_that_is_only_a_tool_call_is_corrected_as_one(served, store, page):
    sown = [{"id": "c", "function": {"name": "sow", "arguments": '{"crop": "oats"}'}}]
    add(store, "a", "", tools=TOOLS, tool_calls=sown)
    page.goto(f"{served.url}/dashboard/call?id=a")
    page.keyboard.press("e")
    page.keyboard.insert_text('[{"name": "sow", "arguments": {"crop": "rye"}}]')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#right")).to_contain_text("rye")

    assert store.corrections.current()[0].answer["content"] == ""
    page.goto(f"{served.url}/dashboard/calls?show=corrected&words=rye")
    expect(page.locator(".calls .right")).to_contain_text("rye")


def test_only_our_own_page_or_the_key_can_write(served, store, page):
    add(store, "a")
    body, url, login = {"call": "a", "verdict": "bad"}, served.url + SAVE, ("me", KEY)
    page.goto(f"{served.url}/dashboard/calls")  # so that the browser has the password
    with endpoint() as (elsewhere, _):
        page.goto(elsewhere)
        page.evaluate(FORGE, [url, json.dumps(body)])
    own, foreign = {"Origin": served.url}, {"Origin": "http://127.0.0.1:1"}
    with httpx.Client(trust_env=False) as http:
        refused = [
            http.post(url, json=body, headers=own),
            http.post(url, json=body, auth=login),
            http.post(url, json=body, auth=login, headers=foreign),
            http.post(url, content=json.dumps(body), auth=login, headers=own),
            http.post(f"{served.url}/v1/rewards", json={}, auth=login, headers=own),
            http.get(f"{served.url}/dashboard/corrections.jsonl"),
        ]
    assert [response.status_code for response in refused] == [401, 401, 403, 415, 401, 401]
    assert not verdicts(store)
    assert served.http.post(SAVE, json=body).is_success
    assert verdicts(store) == {"a": "bad"}


def test_wrong_input_is_explained_and_a_served_answer_has_its_confidence(served, store):
    messages = [{"role": "user", "content": "Hello"}]
    for stream in (False, True):
        sent = served.http.post(
            "/v1/chat/completions", json={"messages": messages, "stream": stream}
        )
        assert "confidence" not in sent.text
    listed = served.http.get(
        "/dashboard/calls?words=hello&kind=&version=0&user=&since=2020-01-01T00:00"
    )
    assert listed.text.count("confidence ") == 2

    queries = "version=x", f"version={10**20}", "min_reward=nan", "since=0001-01-01T00:00%2B09:00"
    assert {served.http.get(f"/dashboard/calls?{query}").status_code for query in queries} == {400}
    assert served.http.get("/dashboard/call?id=%00").status_code == 404
    bodies = {"verdict": "good"}, {"verdict": "fine"}, {"verdict": "corrected", "tool_calls": "["}
    posted = (served.http.post(SAVE, json={"call": "absent"} | body) for body in bodies)
    assert [response.status_code for response in posted] == [404, 400, 400]
