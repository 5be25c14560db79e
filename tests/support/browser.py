"""Headless Chromium, kept off the network, and the status page in it."""

import os
import shutil
import warnings
from contextlib import contextmanager

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By

from tests.support.waiting import wait_for

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1000",
)


def _program(name):
    """Given both paths, Selenium downloads nothing."""
    path = shutil.which(name)
    assert path, f"{name} is not on the PATH. Run `make setup`."
    return path


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium")
    with warnings.catch_warnings(action="ignore"):  # Its successor is for remote drivers only.
        options.ignore_local_proxy_environment_variables()
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver"))) as driver:
        yield driver


class Page:
    """The page, in a tab that holds no token."""

    def __init__(self, driver, url):
        self.driver, self.run = driver, driver.execute_script
        driver.get(f"{url}/status/icon.svg")
        self.run("sessionStorage.clear()")
        driver.get_log("browser")
        driver.get(f"{url}/status/")

    def sign_in(self, token):
        self.see("#sign-in", "Sign in")
        self.find("#token").send_keys(token + "\n")
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Of the matches that are shown."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(each => each.checkVisibility()).map(each => each.textContent)",
            selector,
        )

    def see(self, selector, text=""):
        """Wait for a match that holds the text, and give all of its text."""

        def found():
            return next((each for each in self.texts(selector) if text in each), None)

        return wait_for(found, f"{text!r} in {selector}")

    def see_just(self, selector, texts):
        wait_for(lambda: self.texts(selector) == texts, f"just {texts} in {selector}")

    def click(self, selector, text=""):
        def clicked():
            try:
                for each in self.driver.find_elements(By.CSS_SELECTOR, selector):
                    if text in each.get_property("textContent"):
                        each.click()
                        return True
            except StaleElementReferenceException:  # The page has just drawn it again.
                pass
            return False

        wait_for(clicked, f"{text!r} in {selector}")

    def refresh(self):
        """As on coming back to the tab."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def prefer(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    def resize(self, width):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def complaints(self):
        """Script errors, refusals under the policy, and failed requests, since the last call."""
        return [each["message"] for each in self.driver.get_log("browser")]
