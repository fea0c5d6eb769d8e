"""The page at `/`, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.compat.support import GPT2, KEY, SMOL, load_reference, make_message
from tests.service.page.support import (
    expect_field_error,
    fill_form,
    get_texts,
    run_command,
    select_view,
    wait_for_result,
)

# The left coordinate of each character, except in template tokens.
LEFT_EDGES = """box => {
  const edges = [], range = new Range();
  const nodes = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  while (nodes.nextNode()) {
    const node = nodes.currentNode;
    for (let i = 0; i < node.length && !node.parentElement.closest(".special"); i++) {
      range.setStart(node, i);
      range.setEnd(node, i + 1);
      edges.push(range.getBoundingClientRect().left);
    }
  }
  return edges;
}"""


def test_each_token_highlights_its_characters(page):
    fill_form(page, text="🦀 Ferryman Né")
    assert get_texts(page, ".token") == ["[CLS]", "🦀", "Ferry", "man", "Né", "[SEP]"]
    assert get_texts(page, ".unknown") == ["🦀"]
    assert get_texts(page, "#counts") == ["6 tokens · 13 characters · 1 unknown token"]
    colour = "all => all.map(one => getComputedStyle(one).backgroundColor)"
    assert len(set(page.locator(".token").evaluate_all(colour))) == 5

    fill_form(page, "xlmr", text="中国人民 👍")
    rendered = get_texts(page, ".token")
    page.select_option("#show", "strings")
    assert "▁" in get_texts(page, ".token")
    assert rendered == [string.strip("▁") for string in get_texts(page, ".token")]
    page.select_option("#show", "text")
    fill_form(page, length=3)
    assert get_texts(page, ".token:not(.special)") == rendered[1:-1]


def test_complete_text_is_shown_with_line_breaks(page):
    for text in ("नमस्ते", "  ferry  ", " \n", "", "a\n\nb\tc\u200b"):
        fill_form(page, text=text)
        assert get_texts(page, ".box") == [f"[CLS]{text}[SEP]"]
    marks = "all => all.map(one => getComputedStyle(one, '::before').content).join('')"
    assert page.locator("[data-mark]").evaluate_all(marks) == '"↵""↵""→"'


def test_bidirectional_text_has_same_order_as_input(page):
    text = "مرحبا ferry بالعالم"
    fill_form(page, text=text)
    edges = page.locator(".box").evaluate(LEFT_EDGES)
    first, f, y, last = (edges[index] for index in (0, text.index("f"), text.index("y"), -1))
    assert last < f < y < first


def test_token_id_is_accessible_by_touch_and_keyboard(page):
    fill_form(page, text="Hello world")
    page.locator(".token", has_text="world").tap()
    assert get_texts(page, "#detail") == ['id 2088 · "world" · characters 6–11']
    page.focus("#specials")
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert get_texts(page, "#detail") == ['id 7592 · "hello" · characters 0–5']


@pytest.mark.parametrize(("model", "side"), [("bert", "right"), ("left", "left")])
def test_windows_match_server(page, multi_model_server, model, side):
    text = "The ferryman leaves Nørre pier at 06:40."
    fill_form(page, model, text=text, length=7, stride=2)
    options = {"max_length": 7, "stride": 2, "return_overflowing_tokens": True}
    response = multi_model_server.json(
        model="bert", texts=text, truncation_side=side, return_offsets_mapping=True, **options
    )
    assert get_texts(page, ".box") == [
        f"[CLS]{text[spans[1][0] : spans[-2][1]]}[SEP]" for spans in response["offset_mapping"]
    ]
    page.select_option("#show", "ids")
    rows = response["input_ids"]
    assert [list(map(int, row.split())) for row in get_texts(page, ".box")] == rows
    shared = rows[1][1:3] if side == "right" else rows[1][-3:-1]
    assert list(map(int, get_texts(page, ".box:nth-of-type(2) .shared"))) == shared


def test_pager_reaches_every_window_of_long_text(page):
    sizes = []
    page.on("response", lambda response: sizes.append(int(response.headers["content-length"])))
    fill_form(page, text="ferry " * 12_000, length=512, stride=128)
    headings = get_texts(page, "#parts h2")
    while page.is_enabled("#next"):
        page.click("#next")
        headings += get_texts(page, "#parts h2")
    assert [heading.split()[1] for heading in headings] == [str(n + 1) for n in range(32)]
    expect(page.locator("#next")).to_be_focused()
    page.keyboard.press("Enter")
    assert get_texts(page, "#total") == ["to 32 of 32"]
    assert page.input_value("#first") == "31"
    assert headings[1] == (
        "Window 2 · 512 tokens · characters 2,292–5,351 · overlap of 128 underlined"
    )

    fill_form(page, stride=509)
    expect(page.locator("#counts")).to_contain_text("11,491 windows")
    page.fill("#first", "11491")
    page.keyboard.press("Enter")
    expect(page.locator("#parts h2")).to_contain_text(["Window 11491 · 512 tokens"])
    assert max(sizes) < 1 << 20


def test_long_text_is_rendered_in_batches(page):
    text = "ferry " * 4000
    fill_form(page, text=text)
    assert page.locator(".token").count() == 3000
    page.locator(".box button", has_text="Show more (1,002 tokens left)").click()
    page.select_option("#show", "ids")
    assert page.locator(".token").count() == 4002
    page.select_option("#show", "text")
    assert get_texts(page, ".box") == [f"[CLS]{text}[SEP]"]


def test_timeout_and_server_errors_are_shown_and_can_be_retried(page):
    pending_routes, alert = [], page.locator("#failure")
    page.clock.install()
    page.route("**/v1/encode", lambda route: pending_routes.append(route))
    page.fill("#text", "Hello")
    expect(page.locator("#counts")).to_have_text("Working…")
    expect(page.locator("#parts")).to_have_css("opacity", "0.3")
    page.clock.fast_forward(20_000)
    expect(alert).to_contain_text("has not answered in 20 seconds")
    assert get_texts(page, ".token") == []

    for handler, message in [
        (lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), "no result (status 502)"),
        (lambda route: route.abort(), "cannot be reached"),
    ]:
        page.route("**/v1/encode", handler)
        page.click("#retry")
        expect(alert).to_contain_text(message)
    pending_routes[0].abort()
    page.unroute_all()
    page.click("#retry")
    expect(page.locator(".token")).to_have_text(["[CLS]", "Hello", "[SEP]"])
    expect(alert).to_be_hidden()


def test_input_is_escaped_in_page_and_copied_command(page):
    text = '<b id=bold>it\'s</b> &amp; "$HOME" `echo a` $(echo b) \\n\nEND\n🦀 a\u00a0b e\u0301!!'
    page.context.grant_permissions(["clipboard-read"])
    for input_text in (text, text + " transportation" * 9000):
        fill_form(page, "gpt2", text=input_text)
        assert get_texts(page, ".box")[0].startswith(text)
        assert page.locator("#bold").count() == 0
        page.press("#copy", "Enter")
        command = page.evaluate("navigator.clipboard.readText()")
        assert run_command(command)["input_ids"] == [load_reference(GPT2).encode(input_text).ids]


def test_invalid_number_is_reported_at_its_field(page):
    fill_form(page, stride=-1)
    expect_field_error(page, "#stride", "a whole number, 0 or more")
    fill_form(page, stride=3)
    expect_field_error(page, "#length", "needs a window length")
    page.locator("#length").press_sequentially("1e")
    expect_field_error(page, "#length", "a whole number, 1 or more")
    fill_form(page, length=5)
    expect_field_error(page, "#length", "raise length or lower overlap")
    fill_form(page, length=6)
    assert page.locator("[aria-invalid], #problem:visible").count() == 0


def test_api_key_is_requested_and_never_shown_or_stored(visit, restricted_server):
    page = visit(restricted_server)
    expect_field_error(page, "#key", "needs an API key")
    fill_form(page, key="ключ")
    expect_field_error(page, "#key", "does not accept this key")
    fill_form(page, key=f"{KEY} ", text="Hello")
    assert get_texts(page, ".token") == ["Hello"]
    assert KEY not in page.content() + page.evaluate("JSON.stringify(history.state)")
    assert run_command(page.text_content("#curl"), TOKENPORT_API_KEY=KEY)["input_ids"] == [[15496]]


def test_form_is_restored_after_back_navigation(page):
    fill_form(page, "gpt2", length=9, text="Kept")
    page.get_by_role("link", name="API reference").click()
    page.wait_for_url("**/docs")
    page.go_back()
    expect(page.locator("#model")).to_have_value("gpt2")
    expect(page.locator("#counts")).to_have_text("2 tokens · 4 characters · 1 window")


def test_focused_field_is_restored_after_reload(page):
    page.locator("#text").press_sequentially("Yes. ")
    text = page.input_value("#text")
    wait_for_result(page).reload()
    expect(page.locator("#text")).to_have_value(text)

    fill_form(page, SMOL)
    select_view(page, "Conversation")
    page.click("#add")
    page.keyboard.type("Soon.")
    wait_for_result(page).reload()
    expect(page.get_by_label("Content").last).to_have_value("Soon.")
    expect(page.locator("#model")).to_have_value(SMOL)


def test_retry_reloads_model_list(page, restricted_server):
    def forward_request(route):
        url = restricted_server.home + route.request.url.partition("/tools/text/")[2]
        headers = route.request.headers | {"authorization": f"Bearer {KEY}"}
        route.fulfill(response=route.fetch(url=url, headers=headers))

    fill_form(page, SMOL)
    page.route("**/v1/*", forward_request)
    fill_form(page, text="Hello")
    expect(page.locator("#failure")).to_contain_text("no longer has this model")
    page.click("#retry")
    expect(page.locator("#model option")).to_have_text([GPT2])
    expect(page.locator(".token")).to_have_text(["Hello"])

    page.route("**/v1/*", lambda route: route.abort())
    fill_form(page, text="Hi")
    page.unroute_all()
    page.click("#retry")
    expect(page.locator("#model option")).to_have_text(["bert", "left", "xlmr", "gpt2", SMOL])


def test_conversation_hints_name_the_next_action(page, visit, restricted_server):
    select_view(page, "Conversation")
    expect_field_error(page, "#model", f"Choose one that has, such as {SMOL}")
    fill_form(page, SMOL)
    for _ in range(2):
        page.get_by_role("button", name="Remove").first.click()
    expect(page.locator("#problem")).to_have_text("Add a message to see its tokens.")

    page = wait_for_result(visit(restricted_server))
    fill_form(page, key=KEY)
    select_view(page, "Conversation")
    expect_field_error(page, "#model", "Choose Tokens or Chunks")


def test_chunks_are_shown_with_their_overlap(page):
    select_view(page, "Chunks")
    fill_form(page, text="🦀 The ferry leaves at dawn. " * 4, length=18, stride=7)
    (chunks,) = run_command(page.text_content("#curl"))["chunks"]
    assert get_texts(page, ".box") == [chunk["text"] for chunk in chunks]
    second, overlap = chunks[1], chunks[0]["end"] - chunks[1]["start"]
    assert overlap > 0
    assert get_texts(page, ".shared")[1] == second["text"][:overlap]
    heading = "Chunk 2 · {count} tokens · characters {start}–{end}".format(**second)
    assert get_texts(page, "#parts h2")[1].startswith(heading)


def test_conversation_is_shown_as_rendered_prompt(page, multi_model_server):
    select_view(page, "Conversation")
    expect_field_error(page, "#model", "no chat template")
    fill_form(page, SMOL)
    page.get_by_role("button", name="Remove").first.click()
    page.click("#add")
    page.keyboard.insert_text("At 🌅 <b>dawn</b>.")
    messages = [
        make_message("user", "When does the ferry leave?"),
        make_message("assistant", "At 🌅 <b>dawn</b>."),
    ]
    prompt = multi_model_server.json("/apply-template", model=SMOL, messages=messages)["prompt"]
    assert get_texts(wait_for_result(page), ".box") == [prompt]
    assert get_texts(page, ".special") == re.findall(r"<\|\w+\|>", prompt)
    assert run_command(page.text_content("#curl"))["input_ids"] == [
        load_reference(SMOL).encode(prompt).ids
    ]
