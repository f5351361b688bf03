"""The dashboard, in real Chromium."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from ratoon.store.store import Store
from tests.dashboard.browsers import launched
from tests.dashboard.dashboards import (
    MARKUP,
    add_call,
    begin_run,
    episode,
    group,
    make_step,
    showing,
)
from tests.serving import serving

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@contextmanager
def served(model, folder):
    url = f"sqlite:///{folder / 'store.sqlite'}"
    with (
        serving(model=str(model), database_url=url, runs=folder / "runs") as server,
        Store(url) as store,
    ):
        yield SimpleNamespace(url=server.url, store=store, runs=folder / "runs")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with showing(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """One that must ask nothing of another origin, break no policy, and open no dialog."""
    asked, faults = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append(dialog) or dialog.dismiss())
        page.on("console", lambda note: "net::" in note.text or faults.append(note.text))
        yield page
    assert {url for url in asked if not url.startswith(f"{site.url}/dashboard/")} <= {
        f"{site.url}/"
    }
    assert faults == []


def follow(page, *labels):
    for label in labels:
        page.get_by_role("link", name=label).first.click()
        page.wait_for_load_state()


def test_curves_grow_without_a_reload_and_what_the_reader_opened_stays_open(page, site):
    journal = begin_run(site.runs / "growing")
    make_step(journal, 0.25)
    page.goto(site.url)
    follow(page, "growing")
    page.get_by_text("Left at their defaults").click()
    page.evaluate("window.isSamePage = true")
    reward = page.locator("figure", has_text="Mean reward")
    expect(reward.locator("b")).to_have_text("0.25")

    make_step(journal, 0.75)
    with (site.runs / "growing/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "stage": "grpo", "avg_sc')
        file.flush()
        expect(reward.locator("b")).to_have_text("0.75")
        file.write('ore": 0.5}\n')

    expect(reward.locator("b")).to_have_text("0.5")
    expect(reward.locator(".u-value")).to_have_text(["last", "0.5"])
    expect(page.get_by_text("step 3 of 4")).to_be_visible()
    expect(page.get_by_text("lr_scheduler")).to_be_visible()
    assert page.evaluate("window.isSamePage")


def test_a_page_says_when_it_is_stale_and_recovers(page, site):
    page.goto(f"{site.url}/dashboard/windows")
    page.route("**/windows", lambda route: route.abort())
    expect(page.locator("#live")).to_have_text("Stale")

    page.unroute("**/windows")
    add_call(site.store, window="after the outage")

    expect(page.locator("main")).to_contain_text("after the outage")
    expect(page.locator("#live")).to_have_text("Live")


def test_rollouts_stand_side_by_side_in_light_and_dark_and_fit_a_phone(page, site):
    episodes = episode("oats", 0.0, taste=0.5), episode("rice" * 200, 1.0, taste=0.75)
    make_step(begin_run(site.runs / "pair"), 0.5, group(*episodes))
    page.goto(site.url)
    follow(page, "pair", "Rollouts")
    background = "getComputedStyle(document.body).backgroundColor"

    best, worst = (page.locator("article", has_text=t).bounding_box() for t in ("rice", "oats"))
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 375, "height": 700})

    assert best["y"] == worst["y"]
    assert best["x"] + best["width"] < worst["x"]
    assert page.evaluate(background) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_text_that_arrives_in_a_refresh_stays_text(page, site):
    journal = begin_run(site.runs / "marked")
    make_step(journal, 0.5, group(episode("plain", 1.0)))
    page.goto(site.url)
    follow(page, "marked")
    page.goto(f"{page.url}/rollouts?step=2")

    make_step(journal, 0.5, group(episode(f"{MARKUP}\0\ud83d", 1.0), episode("plain", 0.0)))

    expect(page.locator("article pre").first).to_have_text(MARKUP + r"\x00\ud83d")
    assert page.locator("main :is(img, script, meta), [onerror]").count() == 0


def test_the_browser_itself_refuses_a_script_that_is_not_the_dashboards(browser, site):
    def planting(route):
        answer = route.fetch()
        route.fulfill(response=answer, body=answer.text() + "<script>window.ran = true</script>")

    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/models", planting)
        page.goto(f"{site.url}/dashboard/models")

        expect(page.locator("#live")).to_have_text("Live")
        assert page.evaluate("[document.scripts.length, window.ran]") == [2, None]


def test_with_a_key_the_browser_gives_it_as_the_password(
    browser, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("RATOON_API_KEY", "a-long-enough-secret")
    with served(tiny_model, tmp_path) as site:
        for password, status in [("wrong", 401), ("a-long-enough-secret", 200)]:
            page = browser.new_page(http_credentials={"username": "", "password": password})
            assert page.goto(site.url).status == status

        begin_run(site.runs / "behind the key")

        expect(page.locator("main")).to_contain_text("behind the key")
        page.close()
