"""The web page in Chromium. Any error in its console, or request to another host, fails a test."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_model import write_scripted_model

pytestmark = pytest.mark.unsanitized

MARKDOWN = """## Title
Some **bold**, `a < b && "c"` and 1 < 2 & \\*more\\*, see [docs](https://example.com/?a=1&b=2).

3. three
   - [x] nested

| left | right |
|---|--:|
| it's | 2 |

```c
return "<b>"; // done"""  # as while it streams, the last block is open

HOSTILE = [
    "<script>document.title = 'run'</script>",
    "<img src=x onerror=\"document.title = 'run'\">",
    "a <b>tag</b> and <iframe src=/></iframe>",
    "[click](javascript:document.title='run')",
    "[click](/models/unload)",
]

SCRIPTS = {
    "": "Hello there.",
    "Format": MARKDOWN,
    "Hostile": "\n\n".join([*HOSTILE, "![secret](http://127.0.0.1:1/leak.png)"]),
    "Ponder": "<think>\nLet me see.\n</think>\n\nForty-two.",
}

PATIENCE = 120_000
QUIET = ("disable-gpu", "disable-quic", "no-first-run", "disable-background-networking")
QUIET += ("disable-component-update", "disable-sync")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_scripted_model(folder / "first.gguf", SCRIPTS, context=1024)
    write_scripted_model(folder / "second <b>.gguf", "I am the second.")
    return folder


@pytest.fixture(scope="module")
def server(launch, models):
    with launch("--models-dir", models) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on the PATH"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[f"--{q}" for q in QUIET])


@pytest.fixture
def visit(browser):
    faults, contexts = [], []

    def note_message(message):
        # The browser itself notes each answer with a status of 400 or more.
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def open_page(server, **options):
        usual = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"}
        contexts.append(browser.new_context(**usual | options))
        contexts[-1].set_default_timeout(PATIENCE)
        page = contexts[-1].new_page()
        page.on("console", note_message)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(visit, server):
    opened = visit(server, permissions=["clipboard-read", "clipboard-write"])
    opened.get_by_label("Model", exact=True).select_option("first")
    return opened


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.locator("#draft").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """Returns the finished reply."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def test_markdown_and_code_are_shown_and_html_is_only_text(page):
    reply = ask(page, "Format")
    expect(reply.locator("h2")).to_have_text("Title")
    expect(reply.locator("p").first).to_have_text(
        'Some bold, a < b && "c" and 1 < 2 & *more*, see docs.'
    )
    expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.com/?a=1&b=2")
    expect(reply.locator("ol[start='3'] ul li")).to_have_text("☑ nested")
    expect(reply.locator("td")).to_have_text(["it's", "2"])
    expect(reply.locator("td").last).to_have_css("text-align", "right")
    expect(reply.locator("pre .keyword")).to_have_text("return")
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == 'return "<b>"; // done'

    reply = ask(page, "Hostile <i>question</i>")
    expect(reply.locator("p")).to_have_text([*HOSTILE, "secret"])
    expect(reply.get_by_role("link")).to_have_text(["secret"])
    assert page.locator("#transcript :is(script, img, iframe, b, i)").count() == 0
    assert page.title() == "Format – stoker"


@pytest.mark.slow
def test_thinking_is_folded_and_settings_reach_the_server(page):
    reply = ask(page, "Ponder")
    expect(reply.locator(".prose")).to_have_text("Forty-two.")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.locator("summary").press("Enter")
    expect(reply.get_by_text("Let me see.")).to_be_visible()

    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Theme").select_option("Dark")
    page.keyboard.press("Escape")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(25, 24, 23)")
    with page.expect_request("**/chat/completions") as sent:
        button(page, "Retry").click()
    body = sent.value.post_data_json
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "Ponder"]
    assert (body["temperature"], body["enable_thinking"]) == (0, False)
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".thinking")).to_be_hidden()


def test_history_the_picker_and_the_live_view(page):
    ask(page, "One")
    ask(page, "Two")
    expect(page.locator("#monitor")).to_contain_text(re.compile(r"cpu.*Cache hits[1-9]\d?%"))
    ask(page, "Format")
    assert page.get_by_role("region", name="Generation").locator("circle").count() > 0
    button(page, "New chat").click()
    page.get_by_label("Model", exact=True).select_option("second <b>")
    expect(ask(page, "Other")).to_contain_text("I am the second.")

    page.reload()
    expect(page.locator(".question")).to_have_text(["Other"])
    expect(page.locator("#model")).to_have_value("second <b>")
    page.get_by_role("link", name="One").press("Enter")
    expect(page.locator(".question")).to_have_text(["One", "Two", "Format"])
    button(page, "Delete “One”").press("Enter")
    expect(page.locator("#chats a")).to_have_text(["Other"])
    button(page, "Undo").click()
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two", "Format"])


@pytest.mark.slow
def test_nothing_is_lost_to_a_refusal_or_a_full_storage(page):
    ask(page, "One")
    send(page, "x" * 2000)
    expect(page.get_by_role("alert")).to_contain_text("1024")
    expect(page.locator("#draft")).to_have_value("x" * 2000)
    expect(page.locator(".question")).to_have_text(["One"])

    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached")
    expect(page.locator(".prose")).to_have_text("Hello there.")

    page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2)
            try { localStorage.setItem(size, "x".repeat(size)); } catch {}
    }""")
    ask(page, "Two")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")


@pytest.mark.slow
def test_a_key_is_asked_for_and_a_reply_can_be_stopped(visit, serve, tmp_path):
    model = write_scripted_model(
        tmp_path / "slow.gguf", "On and on. ", context=2**17, idle_layers=8
    )
    end_of_turn = 257
    server = serve("-m", model, "--api-key", "secret", "-l", f"{end_of_turn}-inf")
    page = visit(server)
    for key, hint in (("wrong", "stoker serve"), ("secret", "did not accept")):
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("Ready")
    send(page, "Go")
    expect(page.locator(".prose")).to_contain_text("On and on.")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped")
    server.wait_for_log("cancelled")
    page.reload()
    expect(page.locator(".prose")).to_contain_text("On and on.")
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


@pytest.mark.slow
def test_on_a_phone_the_panels_are_drawers(visit, server):
    size = {"width": 360, "height": 720}
    page = visit(server, viewport=size, is_mobile=True, has_touch=True, color_scheme="dark")
    page.locator("#model").select_option("first")
    page.locator("#draft").fill("Format")
    button(page, "Send").tap()
    expect(button(page, "Retry")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(25, 24, 23)")
    assert page.evaluate(
        "[...document.querySelectorAll('html, #scroller')].map(e => e.scrollWidth)"
    ) == [360, 360]
    button(page, "Live view").tap()
    expect(page.get_by_role("region", name="Memory")).to_be_in_viewport()
    button(page, "Close live view").tap()
    button(page, "Chats").tap()
    page.get_by_role("link", name="Format").tap()
    expect(page.locator("#history")).to_be_hidden()
    expect(button(page, "Chats")).to_be_focused()
