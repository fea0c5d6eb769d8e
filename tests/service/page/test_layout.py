"""What is visible on the page, at desktop and phone sizes."""

import pytest

from tests.service.compat.support import SMOL
from tests.service.page.support import fill_form, get_texts, select_view, wait_for_result

DESKTOP, SHORT_DESKTOP, PHONE = (1280, 720), (1000, 500), (375, 600)
# Whether a tap at the centre of an element's first line would reach that element.
IS_REACHABLE = """element => {
  const { x, y, width, height } = element.getClientRects()[0];
  return width >= 3 && element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def resize_viewport(page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})


@pytest.mark.parametrize("model", ["xlmr", SMOL])
def test_every_token_is_reachable_and_graphemes_are_whole(page, model):
    graphemes = [
        "❤️",
        "👍🏽",
        "🇺🇸",
        "1️⃣",
        "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
        "بِ",
        "سْ",
    ]
    text = "\u0301I {} you {} {} {} {}\n{}{}مِ اللَّهِ لا".format(*graphemes)
    resize_viewport(page, (375, 1400))
    fill_form(page, model, text=text)
    assert text in get_texts(page, ".box")[0]
    for grapheme in graphemes:
        assert any(grapheme in token for token in get_texts(page, ".token")), grapheme
    for mode in ("text", "strings"):
        page.select_option("#show", mode)
        unreachable = f"all => all.filter(one => !({IS_REACHABLE})(one)).map(one => one.title)"
        assert page.locator(".token").evaluate_all(unreachable) == []


def test_count_and_error_stay_visible_in_long_conversation(page):
    fill_form(page, SMOL)
    select_view(page, "Conversation")
    page.locator("#add").evaluate("button => { for (let i = 0; i < 14; i++) button.click(); }")
    message = page.get_by_label("Content").nth(15)
    for model, selector in [(SMOL, "#counts"), ("bert", "#problem")]:
        fill_form(page, model)
        for size in (DESKTOP, SHORT_DESKTOP, PHONE):
            resize_viewport(page, size)
            message.press("a")
            wait_for_result(page)
            for block in ("start", "end"):
                message.evaluate("(element, block) => element.scrollIntoView({ block })", block)
                assert message.evaluate(IS_REACHABLE), (size, block)
                assert page.locator(selector).evaluate(IS_REACHABLE), (size, block)


def test_sticky_lines_do_not_cover_focused_token(page):
    resize_viewport(page, PHONE)
    fill_form(page, text="transportation " * 60, length=52)
    page.focus("#specials")
    for key in ["Tab", *["ArrowRight"] * 45, *["ArrowLeft"] * 45]:
        page.keyboard.press(key)
        assert page.evaluate(f"({IS_REACHABLE})(document.querySelector('.token:focus'))")
    assert page.locator("#detail").evaluate(IS_REACHABLE)
