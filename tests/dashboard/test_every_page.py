"""Every page on a phone's screen, in Chromium and in Firefox."""

import json
import re
from urllib.parse import urlsplit

import pytest

from ratoon.dashboard.app import dashboard
from ratoon.evaluation.verdicts import CanaryTest
from tests.dashboard.browsers import launched
from tests.dashboard.dashboards import (
    MARKUP,
    add_call,
    add_comparison,
    add_kind,
    add_suite,
    add_version,
    begin_run,
    episode,
    every_page,
    group,
    make_step,
    showing,
)
from tests.dashboard.run_samples import always_responding, finish_run
from tests.serving import eventually
from tests.store.samples import logged

PHONE = {"width": 375, "height": 700}
TEXT = MARKUP + "w" * 60
"""Markup, and a word that is wider than the screen."""

FAULTS = """() => {
  const main = document.querySelector("main"), root = document.documentElement, faults = [];
  const report = (fault, element) => faults.push(`${fault}: ${element.outerHTML.slice(0, 120)}`);
  for (const details of main.querySelectorAll("details")) details.open = true;
  const shown = [...document.body.querySelectorAll("*")].filter((each) => each.checkVisibility());

  for (const each of main.querySelectorAll("img, script, meta, [onerror]")) report("planted", each);
  for (const each of [root, ...shown]) {
    const scrolls = each === root || /auto|scroll/.test(getComputedStyle(each).overflowX);
    if (scrolls && each.scrollWidth > each.clientWidth) report("scrolls sideways", each);
  }
  for (const each of main.querySelectorAll("a, button, input, select, textarea, summary")) {
    if (each.checkVisibility() && !each.disabled && each.tabIndex < 0) report("no tab stop", each);
  }

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) =>
    each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
  const written = shown.filter((each) => [...each.childNodes].some((n) => n.data?.trim()));
  for (const scheme of ["light", "dark"]) {
    root.style.colorScheme = scheme;
    for (const each of written) {
      const ratio = luminance(behind(each)) / luminance([getComputedStyle(each).color]);
      if (Math.max(ratio, 1 / ratio) < 4.5) report(`faint in ${scheme}`, each);
    }
  }
  return faults;
}"""


def fill(site, folder):
    """Something for each page to show, with `TEXT` wherever a user or a model can write."""
    store, text = site.store, TEXT
    call = {"role": text, "content": None, "tool_calls": [{"name": text, "arguments": text}]}
    played = episode(text, 1.0, text, text, **{text: 1.0}), episode(call, 0.0, text)
    make_step(begin_run(site.runs / "<b>marked", model=text), 0.5, group(*played, problem=text))
    finish_run(site.runs / "finished", always_responding(2, text), warning=text, model=text)

    test = CanaryTest((0, 1))
    for n in range(60):
        test.add(f"u{n}", n % 2, canary=bool(n % 2))
    won = {"role": "canary", "against": 0, "metric": "mean reward"} | test.summary()
    for name in ("default", text):
        version = add_version(store, name, folder, source=text, config={text: text})
        store.registry.decline(version, {"reasons": [text]})
        store.registry.promote(version, against=0, forced=True, details={"evidence": [won]})
    store.ledger.begin(text, ["t0"], "training", {"windows": [text], "output": text})
    add_suite(store, text, [0.5, 0.6], policy=text)
    add_comparison(store, text, text, error=text, suite=text)

    asked = {"systemPrompt": text, "userPrompt": text, "response": text, "reasoning": text}
    action = {"actionType": text, "parameters": {text: text}, "success": False, "error": text}
    step = {"environmentState": {text: text}, "llmCalls": [asked], "action": action, "reward": 1}
    fields = {"agentId": text, "scenarioId": text, "stepsJson": json.dumps([step])}
    store.add([logged(f"t{n}", window=text, finalPnL=n, **fields) for n in range(21)])
    add_kind(store, text, [{"agrees": True}, {"agrees": False}, {"is_local": True}, *[{}] * 5])
    add_call(store, 1.0, id="corrected", user=text, window=text)
    store.corrections.add("corrected", "corrected", text)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with showing(tmp_path_factory.mktemp("site")) as site:
        fill(site, tmp_path_factory.mktemp("adapter"))
        yield site


@pytest.fixture(scope="module")
def tour(site):
    """For each route of the dashboard, the address of its longest page with users' text."""
    pages = {address: page for address, page in every_page(site.url).items() if "planted" in page}
    longest_first = sorted(pages, key=lambda address: -len(pages[address]))
    paths = {address: urlsplit(address).path.removeprefix("/dashboard") for address in pages}
    return {
        route.path: next((a for a in longest_first if route.path_regex.match(paths[a])), None)
        for route in dashboard(site.store, site.runs, "default").routes
        if "GET" in route.methods and "." not in route.path
    }


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request):
    with launched(request.param) as browser:
        yield browser.new_page(viewport=PHONE)


def test_every_page_can_be_read_in_both_schemes_and_keeps_text_as_text(page, site, tour):
    assert [route for route, address in tour.items() if not address] == []
    faults = {}
    for route, address in (tour | {"error": f"{site.url}/dashboard/nowhere"}).items():
        page.goto(address)
        faults[route] = page.evaluate(FAULTS)
        assert page.evaluate("() => innerWidth") == PHONE["width"]
        if route != "error":
            assert MARKUP[:30] in page.evaluate("() => document.body.textContent"), route

    assert not any(faults.values()), json.dumps(faults, indent=1)


def test_the_keyboard_skips_to_the_content_and_follows_its_link(page, site):
    page.goto(f"{site.url}/dashboard/comparisons")

    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)

    page.wait_for_url(re.compile(r"/comparisons/\d"))


def test_typing_focus_and_scroll_stay_while_a_run_goes_on(page, site, tmp_path):
    journal = begin_run(site.runs / tmp_path.name)
    played = group(*(episode("line\n" * 60 + str(n), n) for n in range(3)))
    make_step(journal, 0.5, played)
    page.goto(f"{site.url}/dashboard/")
    run = page.evaluate("() => document.querySelector('main a[href*=runs]').href")
    page.goto(f"{run}/rollouts?step=1")
    page.evaluate("""() => {
      document.addEventListener("ratoon:refreshed", () => (window.refreshed = true));
      document.querySelector("main details").open = false;
      document.querySelector("input[name=step]").select();
      document.querySelector("input[name=step]").focus();
    }""")
    page.keyboard.type("42")
    page.evaluate("""() => {
      document.querySelector(".rollout .messages").scrollTop = 90;
      scrollTo(0, 60);
    }""")

    make_step(journal, 0.75, played)
    eventually(lambda: page.evaluate("() => !!document.querySelector('a[href*=\"step=2\"]')"))

    assert page.evaluate("""() => [
      window.refreshed, document.activeElement.value, document.querySelector("main details").open,
      document.querySelector(".rollout .messages").scrollTop, scrollY,
    ]""") == [True, "42", False, 90, 60]
