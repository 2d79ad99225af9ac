"""The pages in a real Chromium."""

import shutil

import pytest

from tests.display.pages import HOSTILE, hostile_measurement
from tests.support import invoke

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
# Without these, Chromium asks its makers' servers for updates. No name resolves, whatever a page may hold.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.mark.parametrize("kind", ["images", "speech", "tokens", "table", "verdict"])
def test_a_page_fetches_nothing_and_keeps_text_as_text(browser, kinds, tmp_path, kind):
    path = tmp_path / "page.html"
    if kind == "verdict":
        invoke("check", "--from", hostile_measurement(tmp_path), "--memory", "400m", "--html", path, code=1)
    else:
        invoke("inspect", kinds / kind, "--html", path)
    colours = set()
    for scheme in "light", "dark":
        # The page's own policy is switched off, so that it cannot hide a fault in the escaping.
        page, requests = browser.new_page(viewport=PHONE, color_scheme=scheme, bypass_csp=True), []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.locator("script, #injected").count() == 0
        assert HOSTILE[:60] in page.text_content("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        colours.add(page.evaluate("getComputedStyle(document.querySelector('h1')).color"))
    assert len(colours) == 2
    if kind == "images":
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [30] * 10
    if kind == "speech":
        page.wait_for_function("[...document.querySelectorAll('audio')].every(clip => clip.readyState)")
        assert page.evaluate("[...document.querySelectorAll('audio')].map(clip => clip.duration)") == [0.5, 1, 1.5]
