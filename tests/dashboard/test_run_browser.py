"""Charts, a run's pages and its report, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from ratoon.core.seeds import fingerprint
from tests.dashboard.browsers import launched
from tests.dashboard.dashboards import MARKUP, add_kind, begin_run, make_step, showing
from tests.dashboard.run_samples import always_responding, finish_run

expect.set_options(timeout=30_000)

RECORD_LABELS = """
window.labels = [];
CanvasRenderingContext2D.prototype.fillText = function (text, x) {
    labels.push([text, x + this.measureText(text).width / 2 <= this.canvas.width]);
};"""
ONE_POINT = """(figure, time) => {
    const chart = JSON.parse(figure.dataset.chart);
    chart.lines[0].points = [[time, 1]];
    figure.dataset.chart = JSON.stringify(chart);
    document.dispatchEvent(new Event("ratoon:refreshed"));
}"""


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as browser:
        yield browser


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with showing(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def page(browser):
    """A phone's, which must break no policy and open no dialog."""
    faults = []
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append(dialog) or dialog.dismiss())
        page.on("console", lambda note: faults.append(note.text))
        yield page
    assert faults == []


def test_overlaid_curves_give_their_values_and_keep_the_readers_place_as_they_grow(page, site):
    slow, fast = begin_run(site.runs / "slow"), begin_run(site.runs / "fast", steps=9)
    for step in (1, 2):
        make_step(slow, step / 8)
        make_step(fast, step / 4)
    page.goto(site.url)
    for name in ("slow", "fast"):
        page.get_by_label(f"Overlay {name}").press("Space")
    page.get_by_role("button", name="Overlay").press("Enter")
    chart = page.get_by_label("Mean reward by step")
    lines = chart.locator(".u-series")

    def reads(step, **values):
        expect(lines.first).to_have_text(f"step{step}")
        for name, value in values.items():
            expect(lines.filter(has_text=name)).to_have_text(f"{name}{value}")

    chart.locator(".u-over").hover(position={"x": 3, "y": 30})
    reads(1, slow=0.125, fast=0.25)
    page.mouse.move(0, 0)
    chart.press("End")
    reads(2, slow=0.25, fast=0.5)

    make_step(fast, 0.75)
    expect(page.get_by_text("3 of 9")).to_be_visible()
    reads(2, slow=0.25, fast=0.5)
    page.keyboard.press("ArrowRight")
    reads(3, fast=0.75)

    page.emulate_media(color_scheme="dark")
    expect(chart.locator(".u-marker").nth(1)).to_have_css("border-color", "rgb(94, 203, 150)")


def test_a_time_axis_has_iso_dates_that_fit_even_for_one_point(page, site):
    add_kind(site.store, "Say whether the code is hot or cold.", [{"level": None}] * 12)
    page.add_init_script(RECORD_LABELS)
    page.goto(f"{site.url}/dashboard/kinds")
    expect(page.locator("td code")).to_have_text("serve")
    page.get_by_role("link", name="default:kind-").click()
    chart = page.locator("[data-chart]")
    expect(chart.locator("canvas")).to_be_visible()
    chart.evaluate(ONE_POINT, 1_798_870_980)
    page.wait_for_function("() => labels.some(([text]) => text === '2027-01-02')")

    labels = page.evaluate("labels")
    assert all(re.fullmatch(r"[\d.]+|\d\d:\d\d|\d{4}-\d\d-\d\d", text) for text, _ in labels)
    assert all(fits for _, fits in labels)


def test_a_run_and_its_report_fit_a_phone_and_keep_text_as_text(page, site, tmp_path):
    text = MARKUP + "x" * 200
    finish_run(site.runs / "marked", always_responding(3, f"{text}\ud83d"), text, model=text)

    def check():
        page.locator(".case summary").first.press("Enter")
        expect(page.locator(".case .reply pre").first).to_have_text(rf"mumble{text}\ud83d")
        expect(page.locator("#warnings")).to_contain_text(text)
        page.get_by_label("Mean reward by step").press("ArrowLeft")
        expect(page.locator(".chart .u-value").nth(1)).to_have_text("0.75")
        assert page.locator("main :is(img, script, meta), [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

    page.goto(f"{site.url}/dashboard/runs/{fingerprint('marked')}")
    check()
    with page.expect_download() as saving:
        page.get_by_role("link", name="report").click()
    saving.value.save_as(report := tmp_path / "report.html")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(report.as_uri())
    check()
    assert (page.title(), asked) == (text, [report.as_uri()])
