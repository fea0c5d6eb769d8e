"""Chunks of Markdown, overlaps of whole sentences, and chunks that follow a prompt."""

import random

import pytest

from tests.library.chunking.invariants import check_chunks
from tests.library.chunking.test_chunks import UNSPACED, get_chunk_texts, make_prose
from tests.support.loading import ROOT, load_shared_model

LINES = (
    """
    # Title|## A longer heading of several words|#hashtag|####### seven|  # indented|# 标题
    |```|```python|````|~~~|  ```|```inline``` code|x = f(1)  # comment|- item|||
    |#|===|---|~~~~~~~|--- x|Title|- ```|12. * ~~~ x|-```|3 ```|- # item|1.
""".replace("\n    ", "")
    .strip()
    .split("|")
)


@pytest.fixture
def split_text():
    def split(text, max_length, stride=0):
        options = {"max_length": max_length, "stride": stride, "add_special_tokens": False}
        return get_chunk_texts(load_shared_model("bert-base-uncased")[0], text, **options)

    return split


def make_markdown(rng):
    def make_line():
        if rng.random() < 0.7:
            return rng.choice(LINES)
        return rng.choice([make_prose(rng, 8), make_prose(rng, 25), UNSPACED])

    return rng.choice(["\n", "\r\n"]).join(make_line() for _ in range(rng.choice([1, 40])))


@pytest.mark.bounds
def test_heading_is_the_strongest_boundary_and_stays_with_what_follows(split_text):
    assert split_text("a b c d e\n# f\ng\n\nh i j k", 10) == ["a b c d e", "# f\ng\n\nh i j k"]
    assert split_text("a b\n\n# c\n\n## d\n\ne f g h", 8)[0] == "a b\n\n# c\n\n## d\n\ne"
    assert split_text("a b\n\n# c\n\n## d\n\ne f g h", 7) == ["a b", "# c\n\n## d\n\ne f", "g h"]
    assert split_text("a b c d e\n#f\ng\n\nh i j k", 10)[0] == "a b c d e\n#f\ng"


@pytest.mark.bounds
@pytest.mark.parametrize("stride", [0, 3])
@pytest.mark.parametrize("fence", ["```", "~~~"])
def test_fenced_code_stays_whole_if_it_fits(split_text, fence, stride):
    code = f"{fence}\na b c\n\n# d\ne\n{fence}"
    assert split_text(f"x y\n{code}\nz", 12, stride) == ["x y", code, "z"]
    assert split_text(f"x y\n# h\n{code}", 14, stride) == ["x y", f"# h\n{code}"]


@pytest.mark.bounds
@pytest.mark.parametrize("marker", ["- ", "*   ", "+\t", "1. ", "12) ", "- 1. "])
def test_fence_may_open_after_a_list_marker(split_text, marker):
    code, section = f"{marker}```\n  a b\n\n  c\n  ```", "# g\n\nh i j k l m n o"
    assert split_text(f"u v w x y z\n{code}", 12) == ["u v w x y z", code]
    # The closing line opens no fence, which would hide the heading.
    assert split_text(f"{code}\n{section}", 16) == [code, section]


@pytest.mark.bounds
@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize("underline", ["====", "----", "~~~~"])
def test_underlined_heading_stays_with_what_follows(split_text, underline, line_break):
    first, second = "a b c d e f", f"g\n{underline}\n\nh i\n\nj".replace("\n", line_break)
    assert split_text(first + 2 * line_break + second, 11) == [first, second]


def test_comment_with_an_empty_line_stays_with_its_code(split_text):
    assert split_text("a b\n\n# c d\n#\n# e f\ng", 8) == ["a b", "# c d\n#\n# e f\ng"]


def test_comment_after_a_separator_line_is_no_heading_boundary(split_text):
    assert split_text("a b c d e\n\n#-\n# f\ng h", 9) == ["a b c d e", "#-\n# f\ng h"]


def test_comment_in_fenced_code_is_no_heading(split_text):
    chunks = split_text("```\na b c\n# d\n\ne f g h i\n```", 10)
    assert chunks == ["```\na b c\n# d", "e f g h i\n```"]


@pytest.mark.bounds
def test_overlap_starts_at_a_sentence_where_one_fits(split_text):
    assert split_text("A b c. Ok e\nf. Go h i j k l", 8, 6)[1].startswith("Ok e\nf.")
    assert split_text("A b\nc d. Ok f. Go h i j k", 8, 6)[1].startswith("Ok f. Go")
    assert split_text("A b c d\ne f g.\n\nGo h i j", 8, 5)[1].startswith("e f g.")
    assert split_text("A b c d e f g. Go h i j", 8, 3)[1].startswith("f g.")
    assert split_text("一二三四。五六。七八九十", 8, 5)[1].startswith("五六。")


@pytest.mark.parametrize("model", ["bert-base-uncased", "gpt2", "t5-small"])
@pytest.mark.parametrize("prompt", ["", "passage: ", "x"])
def test_random_markdown(model, prompt):
    rng = random.Random(model + prompt)
    for max_length, stride in ((12, 0), (30, 8), (64, 0), (64, 50)):
        texts = [make_markdown(rng) for _ in range(4)]
        check_chunks(load_shared_model(model)[0], texts, max_length, stride, prompt=prompt)


def test_no_chunk_of_the_manual_ends_with_a_heading():
    texts = [(ROOT / "docs" / name).read_text() for name in ("chunks.md", "library.md")]
    for chunks in check_chunks(load_shared_model("gpt2")[0], texts, 256, 32, prompt="passage: "):
        assert not [chunk for chunk in chunks if chunk.text.splitlines()[-1].startswith("##")]


@pytest.mark.bounds
@pytest.mark.parametrize(
    "line", ["#\nb\n", "a\n===\n", "# a\n", "```\n", "# \n```\n```\n", "`", "#", "- ", "1"]
)
def test_dense_markdown_is_chunked_whole(split_text, line):
    assert "".join("".join(split_text(line * 2000, 16)).split()) == "".join(line.split()) * 2000
