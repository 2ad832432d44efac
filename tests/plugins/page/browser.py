"""`browser.py URL KEY CHECK FOLDER` runs one check of the web page in Chromium, and leaves a screenshot there."""

import json
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

URL, KEY, CHECK, FOLDER = sys.argv[1:]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

MARKDOWN = """# Title
Some **bold**, *slanted*, ~~struck~~ and `co*d*e` in snake_case_names, 2 * 3 * 4, and \\*stars\\*.

3. three
   - inner
4. four

> quoted

```python
if a < b:
    print("**")
```

| a | b |
|---|--:|
| 1 | **2** |
"""
HTML = (
    "<h2>Title</h2><p>Some <strong>bold</strong>, <em>slanted</em>, <del>struck</del> and <code>co*d*e</code> in "
    "snake_case_names, 2 * 3 * 4, and *stars*.</p>"
    '<ol start="3"><li><p>three</p><ul><li><p>inner</p></li></ul></li><li><p>four</p></li></ol>'
    '<blockquote><p>quoted</p></blockquote><pre><code>if a &lt; b:\n    print("**")</code></pre>'
    "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td><strong>2</strong></td></tr></table>"
)
LITERAL = [
    "<script>window.broken = 1</script>",
    f'<img src="{URL}/leak" onerror="window.broken = 1">',
    f'<iframe src="{URL}/leak"></iframe><style>@import "{URL}/leak";</style><svg onload="window.broken = 1">',
    "[a](javascript:window.broken=1)",
    "[a](JaVaScRiPt:window.broken=1) [b](data:text/html,x) [c](&#106;avascript:x) [d](/leak)",
]
TRICKY = [f"![picture]({URL}/leak)", f'[a]({URL}/"onmouseover="window.broken=1)', "```\n</code></pre><b>\n```"]
HUGE = [">" * 5000, "- " * 5000 + "a", "*a " * 10_000, "[" * 20_000, "`a" * 5000, "a|b\n" + "-" * 20_000, "W" * 5000]


def enter(page):
    page.get_by_label("API key").fill(KEY)
    expect(page.get_by_label("Model")).to_have_value("toy")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer_with(page, text):
    """No small model writes these on demand, so the browser is given them in place of the server's answer."""
    events = [{"choices": [{"delta": {"content": text[at : at + 50]}}]} for at in range(0, len(text), 50)]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    say(page, text[:100])
    expect(page.locator("article.assistant").last).to_have_attribute("aria-busy", "false")
    return page.locator("article.assistant > div").last


def chat(page):
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    say(page, "Hello")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    enter(page)
    expect(page.get_by_role("alert")).to_be_empty()
    for label, value in {"System prompt": "Be brief", "Temperature": "0.5", "Max tokens": "9", "Seed": "0"}.items():
        page.get_by_label(label).fill(value)
    messages = [{"role": "system", "content": "Be brief"}]
    for turn, text in enumerate(["Hello", "Again"]):
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "temperature": 0.5, "max_tokens": 9, "seed": 0}
        with page.expect_request("**/chat/completions") as sent:
            say(page, text)
        assert sent.value.post_data_json.items() >= body.items()
        expect(page.locator("article.assistant small").nth(turn)).to_contain_text("9 tokens")
        reply = page.request.post(f"{URL}/v1/chat/completions", data=body, headers={"x-api-key": KEY}).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def keyboard(page):
    expect(page.get_by_label("Message")).to_be_focused()
    for _ in range(2):
        page.keyboard.press("Tab")
    page.keyboard.type(KEY)
    expect(page.get_by_label("Model")).to_have_value("toy")
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    assert page.locator("article.user").text_content() == "a\nb"
    expect(page.locator("article.assistant > div")).not_to_be_empty()
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#speed")).not_to_have_text("0")
    page.keyboard.press("Escape")
    expect(page.locator("article.assistant small")).to_have_text("Stopped")
    expect(page.locator("#running")).to_have_text("0")


def markdown(page):
    enter(page)
    assert answer_with(page, MARKDOWN).inner_html() == HTML


def hostile(page):
    enter(page)
    for text in LITERAL:
        assert answer_with(page, text).text_content() == text
    for text in TRICKY + HUGE:
        answer_with(page, text)
    names = page.eval_on_selector_all("article *", "all => all.flatMap(e => [e.localName, ...e.getAttributeNames()])")
    harmless = "div details summary small p a pre code blockquote ul li hr hidden href title target rel"
    assert set(names) <= set(harmless.split()), set(names)
    assert [link.get_attribute("href").startswith(URL) for link in page.locator("article a").all()] == [True, True]
    assert page.evaluate("window.broken") is None


def phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    enter(page)
    answer_with(page, f"{MARKDOWN}\n```\n{'wide ' * 50}\n```\n{'W' * 200}")
    expect(page.get_by_label("Temperature")).to_be_hidden()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement.scrollWidth, turns.scrollWidth]") == [360, 360]
    assert max(page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/g).map(Number)")) < 50
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Temperature")).to_be_visible()


with sync_playwright() as playwright:
    expect.set_options(timeout=60_000)
    page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    page.goto(URL)
    try:
        globals()[CHECK](page)
    finally:
        page.screenshot(path=f"{FOLDER}/{CHECK}.png")
    assert errors == []
    assert [url for url in requests if not url.startswith(f"{URL}/") or "leak" in url] == []
