"""Chromium and Firefox as the system has them, kept from everything but loopback."""

import shutil
import socket
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright
from selenium import webdriver
from selenium.webdriver import ActionChains, FirefoxOptions, FirefoxService, Keys

from tests.serving import eventually
from tests.tools import program

ONLY_LOOPBACK = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def launched(name):
    """Keep it for one module at most, as Playwright keeps an event loop running in its thread."""
    return {"chromium": _chromium, "firefox": _firefox}[name]()


@contextmanager
def _chromium():
    path = program("chromium", "Chromium")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=ONLY_LOOPBACK)) as browser,
    ):
        yield browser


@contextmanager
def _firefox():
    """Through Selenium, since Playwright drives only a Firefox of its own making."""
    options = FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or program("firefox", "Firefox")
    options.add_argument("-headless")
    options.enable_bidi = True  # for a viewport that is narrower than any window
    service = FirefoxService(program("geckodriver", "geckodriver"))
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        for name, value in _offline(dead_end.getsockname()[1]).items():
            options.set_preference(name, value)
        with webdriver.Firefox(options, service) as driver:
            yield _Firefox(driver)


def _offline(port):
    """Firefox asks loopback directly, and all else through a proxy that is not listening."""
    return {
        "network.proxy.type": 1,
        "network.proxy.socks": "127.0.0.1",
        "network.proxy.socks_port": port,
        "network.proxy.socks5_remote_dns": True,
        "network.proxy.failover_direct": False,
        "network.proxy.allow_bypass": False,
        "network.dns.disabled": True,
        "network.trr.mode": 5,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
    }


class _Firefox:
    """The few methods of Playwright's browser and page that the tests of both browsers use."""

    def __init__(self, driver):
        self._driver, self.keyboard = driver, self

    def new_page(self, viewport):
        tab = self._driver.current_window_handle
        self._driver.browsing_context.set_viewport(tab, viewport=viewport)
        return self

    def goto(self, url):
        self._driver.get(url)

    def wait_for_url(self, pattern):
        eventually(lambda: pattern.search(self._driver.current_url))

    def evaluate(self, function, argument=None):
        return self._driver.execute_script(f"return ({function})(arguments[0])", argument)

    def type(self, text):
        ActionChains(self._driver).send_keys(text).perform()

    def press(self, key):
        self.type(getattr(Keys, key.upper()))
