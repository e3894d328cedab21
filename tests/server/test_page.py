"""The page, in the Chromium on PATH."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import ODD_TITLE
from tests.servers import serving

pytestmark = pytest.mark.extended
KEY, USER = "a-secret", "user-number-14"
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def server(shop):
    with serving(shop / "retrieval-0", "--ranker", shop / "ranking-0", key=KEY) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture
def page(browser, server):
    """As wide as a small phone, and unlocked by keyboard."""
    page, faults = browser.new_page(viewport={"width": 320, "height": 640}), []
    page.on("pageerror", lambda error: faults.append(error))

    def keep_home(route):
        if route.request.url.startswith(server.url):
            return route.continue_()
        faults.append(route.request.url)
        return route.abort()

    # Before the page loads: Chromium starts to intercept late, so a test's own route could miss.
    page.route("**/*", keep_home)
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That is not the server's key.")
    enter(page, KEY)
    expect(page.locator("#list-note")).to_contain_text("What is popular now")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert (faults, page.title()) == ([], "jagrec")
    page.close()


def enter(page, text):
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def ids_in(page, list_name):
    return page.locator(f"#{list_name} .name small")


def test_a_user_a_history_and_similar_items_by_keyboard(page, server):
    page.get_by_label("Pick a user").focus()
    page.keyboard.type(USER)
    expect(page.locator("#users button").last).to_contain_text(USER)
    page.keyboard.press("Enter")
    expect(ids_in(page, "list")).to_have_text(
        server.ask("/recommend", {"user": USER}).body["items"]
    )
    page.get_by_label("Or make a history").focus()
    enter(page, "no such thing")
    expect(page.locator("#items")).to_have_text("No item matches.")
    enter(page, "bold")
    expect(page.locator("#history")).to_contain_text(ODD_TITLE)
    assert page.locator("main img, main b").count() == 0
    wanted = server.ask("/recommend", {"history": ["i7"]}).body["items"]
    expect(ids_in(page, "list")).to_have_text(wanted)
    for _ in range(3):  # Past the history and the search's one item.
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(ids_in(page, "similar")).to_have_text(
        server.ask("/similar", {"item": wanted[0]}).body["items"]
    )
    page.get_by_role("button", name="Remove").press("Enter")
    expect(page.locator("#list-note")).to_contain_text("What is popular now")


def test_the_form_scores_a_row_and_shows_what_is_wrong(page, server, rows):
    for name, value in rows[0].items():
        page.locator("#fields").get_by_label(re.compile(f"^{name} ")).fill(str(value))
    page.keyboard.press("Enter")
    (score,) = server.ask("/predict", {"rows": rows[:1]}).body["predictions"]
    expect(page.locator("#score")).to_have_text(f"click: {score:#.4g}")
    (price := page.get_by_label("price")).focus()
    enter(page, "<b>cheap</b>")
    expect(page.get_by_role("alert")).to_contain_text("'<b>cheap</b>'")
    expect(price).to_have_attribute("aria-invalid", "true")
    page.route("**/predict", lambda route: route.abort())
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.reload()  # The tab keeps the key.
    expect(page.locator("#score")).to_have_text("No score yet.")
