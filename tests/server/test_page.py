"""The chat page, in Chromium, against a real server."""

import json
import re
import shutil
from html import escape

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.process import KEY, serve, wait_until
from tests.shared import data, require

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def server():
    flags = ["--template", "llama2", "--api-key", KEY, "--threads", "1"]
    with serve(data("stories260K/stories260K.bin"), *flags, "--device", "reference") as running:  # slow enough to stop
        yield running


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "needs chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as opened,
    ):
        yield opened


@pytest.fixture
def visit(browser, server):
    """Afterwards, checks that no script failed, nothing broke the server's policy, and no other host was called."""
    contexts, faults = [], []

    def open_page(key=KEY, **device):
        contexts.append(browser.new_context(**device))
        page = contexts[-1].new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        give_key(page, key)
        if key == KEY:
            expect(page.get_by_label("Model")).to_have_value("stories260K")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def configure(page, **values):
    page.get_by_role("button", name="Settings", exact=True).click()
    for name, value in values.items():
        field = page.locator(f"#settings [name={name}]")
        field.select_option(value) if name == "syntax" else field.fill(str(value))
    page.keyboard.press("Escape")


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def finished(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator("article").last


def test_a_conversation_by_keyboard_is_what_the_api_gives(visit, server):
    page = visit()
    configure(page, system="Be kind", temperature=0.8, top_k=20, seed=5, max_tokens=12)
    messages = [{"role": "system", "content": "Be kind"}]
    page.get_by_label("Message").focus()
    for keys, text in [(["H", "Shift+Enter", "i"], "H\ni"), (["?"], "?")]:
        for key in [*keys, "Enter"]:
            page.keyboard.press(key)
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "temperature": 0.8, "top_k": 20, "seed": 5, "max_tokens": 12}
        messages.append(server.call("/v1/chat/completions", body).json["choices"][0]["message"])
        expect(finished(page).locator(".answer")).to_have_text(messages[-1]["content"], use_inner_text=True)
    expect(finished(page).locator(".facts")).to_have_text(re.compile(r"token limit · 12 tokens · [\d.]+ tok/s"))
    page.reload()
    expect(page.locator(".asked")).to_have_text(["H i", "?"])
    expect(page.locator("[name=seed]")).to_have_value("5")
    page.get_by_role("button", name="New chat").press("Enter")
    expect(page.locator("article")).to_have_count(0)


# From inside the page, since so small a model could finish before a key arrived from here.
ESCAPE_AT_FIRST_TEXT = """new MutationObserver((_, observer) => {
    if (!document.querySelector(".answer pre")) return;
    observer.disconnect();
    document.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
}).observe(turns, { childList: true, subtree: true })"""


def test_stop_cancels_the_work_and_regenerate_replaces_the_reply(visit, server):
    page = visit()
    configure(page, syntax="regex", constraint="Lily [a-z ]{9999}")
    page.evaluate(ESCAPE_AT_FIRST_TEXT)
    send(page, "Go")
    expect(finished(page).locator(".facts")).to_have_text("Stopped")
    expect(finished(page).locator(".answer")).to_contain_text("Lily")
    wait_until(lambda: " 499 " in server.log.read_text(), seconds=90)
    configure(page, syntax="json_schema", constraint='{"enum": [["*a*", "*b*"]]}')
    page.get_by_role("button", name="Regenerate").click()
    assert json.loads(finished(page).locator("pre").text_content()) == ["*a*", "*b*"]
    expect(page.locator("article")).to_have_count(1)


def test_a_refusal_is_shown_and_loses_nothing(visit):
    page = visit(key="wrong")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    give_key(page, KEY)
    configure(page, syntax="regex", constraint="(")
    send(page, "Keep me")
    expect(page.get_by_role("alert")).to_contain_text("regex")
    expect(page.get_by_label("Message")).to_have_value("Keep me")
    expect(page.locator("article")).to_have_count(0)


def test_old_turns_are_left_out_when_the_context_fills(visit):
    page = visit()
    configure(page, syntax="regex", constraint="<think>Hmm</think>ok")
    for _ in range(2):
        send(page, "z" * 300)
        expect(finished(page).locator(".answer pre")).to_have_text("ok")
    expect(finished(page).locator(".reasoning")).to_have_text("Hmm")
    assert [each.is_visible() for each in page.locator(".dropped").all()] == [False, True]


def test_on_a_phone_in_the_dark(visit):
    page = visit(viewport={"width": 340, "height": 640}, is_mobile=True, has_touch=True, color_scheme="dark")
    configure(page, syntax="regex", constraint="<img src=x>o{120}")
    send(page, "<b>" + "w" * 120)
    expect(finished(page).locator("pre")).to_have_text("<img src=x>" + "o" * 120)
    expect(page.locator("article img, article b")).to_have_count(0)
    assert page.evaluate("[document.documentElement, scroller].map((each) => each.scrollWidth)") == [340, 340]

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 64
    page.get_by_role("button", name="light and dark").tap()
    assert brightness() > 192


# What CommonMark and GitHub's tables give, but for headings one level lower and a paragraph in every list item.
MARKDOWN = {
    "# Hi\ntext": "<h2>Hi</h2><p>text</p>",
    "*a* **b** ***c*** ~~d~~ `*e*`": "<p><em>a</em> <strong>b</strong> <strong><em>c</em></strong> <del>d</del> "
    "<code>*e*</code></p>",
    "**a *b* c** *d **e** f*": "<p><strong>a <em>b</em> c</strong> <em>d <strong>e</strong> f</em></p>",
    "**a *b*** __c__": "<p><strong>a <em>b</em></strong> <strong>c</strong></p>",
    r"2 * 3 * 4, a_b_c, \*d\*, **open": "<p>2 * 3 * 4, a_b_c, *d*, **open</p>",
    "3. a\n   - b\n\n4. c\n\nd": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>",
    "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "```py\n# a\n\n  *b*": "<figure><figcaption><span>py</span><button>Copy</button></figcaption>"
    "<pre># a\n\n  *b*</pre></figure>",
    "|a|b|\n|-|-:|\n|1|2\\||": "<div><table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2|</td></tr></table></div>",
    "[a](https://a.example/b_(c)), https://d.example.": '<p><a href="https://a.example/b_(c)">a</a>, '
    '<a href="https://d.example">https://d.example</a>.</p>',
    "![a](https://a.example/b.png)": '<p><a href="https://a.example/b.png">a</a></p>',
}
STAYS_TEXT = ["<script>alert(1)</script>", "<img src=x onerror=alert(1)>", "[a](javascript:alert(1))", "[a](/metrics)"]
RENDER = """async (texts) => {
    const { markdown } = await import("./page/markdown.js");
    return texts.map((text) => markdown(text).map((node) => node.outerHTML).join(""));
}"""


def test_markdown(visit):
    page = visit()
    expected = MARKDOWN | {text: f"<p>{escape(text)}</p>" for text in STAYS_TEXT}
    rendered = [re.sub(r' (?!href)\w+="[^"]*"', "", html) for html in page.evaluate(RENDER, list(expected))]
    assert rendered == list(expected.values())
    streaming = [text[:end] for text in expected for end in range(1, len(text))]
    runaway = [mark * 5000 for mark in (">", "- ", "*a ", "[", "`", "_", "|-\n")]
    assert all(page.evaluate(RENDER, streaming + runaway))
