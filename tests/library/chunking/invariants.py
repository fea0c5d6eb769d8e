"""The documented invariants of chunks, checked with the reference and by trying every boundary."""

import re
from itertools import pairwise

import regex

# Strongest first, after headings. Each match ends at a boundary.
LEVELS = [
    re.compile(pattern)
    for pattern in (
        r"\S(?=[^\S\r\n]*(?:\r\n|\r(?!\n)|\n)[^\S\r\n]*[\r\n])",
        r"\S(?=[^\S\r\n]*[\r\n])",
        r"[.!?…։؟۔।॥።。！？｡။។][\"')\]*»”’」』）》]{0,4}(?=\s)"
        r"|[。！？｡။។][\"')\]*»”’」』）》]{0,4}(?![\"')\]*»”’」』）》。！？｡။។])",
        r"\S(?=\s)",
    )
]


def find_enclosing_clusters(text):
    """Maps each position inside a grapheme cluster, extended by all combining marks, to it.

    A cluster that starts with a space includes the one before, as no chunk can end between them.
    """
    pattern = r"[\p{Cc}\p{Zl}\p{Zp}]|\X(?:(?=\p{M}|[^\S\p{Cc}]+[\p{M}\p{GCB=Extend}\u200d])\X)*"
    return {
        position: match[0]
        for match in regex.finditer(pattern, text)
        for position in range(match.start() + 1, match.end())
    }


def find_blocks(text):
    """The ranges of headings with the next word and of fenced code, and where headings start."""
    blocks, heading_starts, begin, fence, position = [], [], None, None, 0
    while line := re.compile(r"(\S.*?)[^\S\n]*$", re.MULTILINE).search(text, position):
        start, content, gap = line.start(), line[1], text[position : line.start()]
        is_unindented, position = gap.endswith("\n") or not position, line.end()
        opening = re.fullmatch(r"(?:(?:[-+*]|[0-9]+[.)])\s+)*(`{3,}|~{3,})[^`]*", content)
        is_heading = is_unindented and re.match(r"#{1,6}(\s|$)", content)
        if is_unindented and not (is_heading or fence or opening):
            tilde_count = max(len(line[0].encode()) - 1, 4)
            pattern = re.compile(rf"\n(={{3,}}|-{{3,}}|~{{{tilde_count},}})[^\S\n]*$", re.MULTILINE)
            starts_paragraph = begin is not None or len(gap) > 1 or not text[:start].strip()
            if starts_paragraph and (underline := pattern.match(text, position)):
                is_heading, position = True, underline.end()
        if fence:
            if content.startswith(fence) and not content.strip(fence[0]):
                blocks.append((begin, line.end(1)))
                begin = fence = None
        elif is_heading:
            if begin is None:
                begin = start
                if not re.search(r"(^|\n)[^\S\n]*#.*\n\Z", text[:start]):
                    heading_starts.append(start)
        else:
            if begin is not None:
                word = re.match(r".[^\0- ]*", content)[0]
                blocks.append((begin, start + (len(word) if len(word[1:].encode()) < 48 else 1)))
            if opening:
                begin, fence = start if begin is None else begin, opening[1]
            else:
                begin = None
    return blocks, heading_starts


def check_chunks(tokenizer, texts, max_length, stride=0, add_special_tokens=True, prompt=""):
    options = {"max_length": max_length, "stride": stride, "add_special_tokens": add_special_tokens}
    results = tokenizer.chunk(texts, prompt=prompt, **options)
    assert len(results) == len(texts)

    def count_tokens(text, special=add_special_tokens, prefix=prompt):
        return len(tokenizer.reference.encode(prefix + text, add_special_tokens=special).ids)

    for text, chunks in zip(texts, results, strict=True):
        covered, clusters = 0, find_enclosing_clusters(text)
        blocks, heading_starts = find_blocks(text)
        blocks = [(a, b) for a, b in blocks if count_tokens(text[a:b]) <= max_length]
        in_blocks = {position for begin, end in blocks for position in range(begin + 1, end)}
        heading_ends = {len(text[:start].rstrip()) for start in heading_starts}
        for chunk in chunks:
            assert not {chunk.start, chunk.end} & in_blocks, chunk
            assert chunk.text == text[chunk.start : chunk.end] == chunk.text.strip() != ""
            assert chunk.count == count_tokens(chunk.text) <= max_length
            assert not text[covered : chunk.start].strip()
            covered = chunk.end
            for position in {chunk.start, chunk.end} & clusters.keys():
                is_outer = not text[:position].strip() or not text[position:].strip()
                assert is_outer or count_tokens(clusters[position].strip()) > max_length, chunk
        assert not text[covered:].strip()
        if count_tokens(text.strip()) <= max_length:
            assert len(chunks) <= 1
        covered = 0
        for chunk, next_chunk in pairwise(chunks):
            assert chunk.start < next_chunk.start and chunk.end < next_chunk.end
            assert count_tokens(text[next_chunk.start : chunk.end], False, "") <= stride
            assert stride or next_chunk.start >= chunk.end
            excluded = in_blocks | clusters.keys()
            _check_end(text, chunk, covered, max_length, count_tokens, excluded, heading_ends)
            covered = chunk.end
    return results


def _check_end(text, chunk, covered, max_length, count_tokens, excluded, heading_ends):
    """At the strongest level that has a fitting end, no such end is passed over."""
    for level in (None, *LEVELS):
        ends, token_counts = [], []
        matches = level.finditer(text.rstrip(), max(chunk.start, covered - 5)) if level else ()
        for end in map(re.Match.end, matches) if level else sorted(heading_ends):
            next_start = len(text) - len(text[end:].lstrip())
            if end > covered and not {end, next_start} & excluded:
                if (token_count := count_tokens(text[chunk.start : end])) > max_length:
                    break
                ends.append(end)
                token_counts.append(token_count)
        if ends and 2 * token_counts[-1] >= max_length:
            assert 2 * chunk.count >= max_length, (chunk, ends)
            # Among full stops, those that surely end a sentence come first.
            assert chunk.end in (ends if level is LEVELS[2] else ends[-1:]), (chunk, ends)
            return
