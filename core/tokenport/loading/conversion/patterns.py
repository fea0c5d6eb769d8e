"""The vendors' split patterns, and the translation of fancy-regex syntax to Oniguruma's."""

import re

from tokenport.errors import LoadError

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def build_word_pattern(digits: str, contraction: str = CONTRACTION) -> str:
    """In the style of GPT-4: any run of letters is a word."""
    return rf"{contraction}|{PREFIX}\p{{L}}+|{digits}|{SYMBOLS}[\r\n]*|{SPACES}"


def build_cased_pattern(
    upper: str, lower: str, suffix: str, digits: str, after_symbols: str = r"\r\n/"
) -> str:
    """In the style of GPT-4o: a letter in `upper` after one in `lower` starts a new word."""
    words = f"{PREFIX}[{upper}]*[{lower}]+{suffix}|{PREFIX}[{upper}]+[{lower}]*{suffix}"
    return f"{words}|{digits}|{SYMBOLS}[{after_symbols}]*|{SPACES}"


GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)|\s+"
CL100K = rf"{CONTRACTION}|{PREFIX}\p{{L}}+|{THREE_DIGITS}|{SYMBOLS}[\r\n]*|\s+\z|{SPACES}"
LLAMA3, QWEN = build_word_pattern(THREE_DIGITS), build_word_pattern(DIGIT)
O200K = build_cased_pattern(_UPPER, _LOWER, f"{CONTRACTION}?", THREE_DIGITS)
TEKKEN = build_cased_pattern(_UPPER, _LOWER, "", DIGIT)
_NON_HAN = rf"{_UPPER}&&[^\p{{Han}}]", rf"{_LOWER}&&[^\p{{Han}}]"
KIMI = r"\p{Han}+|" + build_cased_pattern(*_NON_HAN, f"{CONTRACTION}?", THREE_DIGITS, r"\r\n")
MATCH_ALL_TEXT = (GPT2, CL100K, LLAMA3, QWEN, O200K, TEKKEN, KIMI)
CLIP = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
# These replace BertPreTokenizer and Punctuation, whose Unicode version is older than Oniguruma's.
_PUNCTUATION = r"\p{P}$+<=>^`|~"
PUNCTUATION, BERT_WORDS = f"[{_PUNCTUATION}]", rf"[{_PUNCTUATION}]|[^\s{_PUNCTUATION}]+"

_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}"
_CLASS_ESCAPES, _ANCHORS = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}, {"^": r"\A", "$": r"\z"}
_LEXEME = re.compile(
    r"(?s)\\[pPxu]\{[^}]*\}|\\[pP].|\\x..|\\.|\[:\^?\w+:\]|\[\^?\]?|\(\?[a-zA-Z-]+[:)]"
    r"|\{\d*,?\d*\}[+?]?|--|~~|."
)
_UNSUPPORTED_LEXEME = re.compile(r"\\[bB<>U]|\\u\{.*|\[:.*|\(\?(?!i:)[a-zA-Z-]+[:)]")
_SYNTAX_ERROR = "a pattern uses {!r}, which `tokenizers` 0.23 would read differently"


def from_fancy_regex(pattern: str) -> str:
    """Translates a pattern of tiktoken or `tokenizers` 1.x for the reference's engine, Oniguruma.

    In Oniguruma, `$` ends any line, and `{1,3}+` is a nested quantifier, not a possessive one.
    """
    lexemes: list[str] = []
    class_depth = 0
    for match in _LEXEME.finditer(pattern):
        lexeme = match[0]
        if _UNSUPPORTED_LEXEME.fullmatch(lexeme) or (class_depth and lexeme in ("--", "~~")):
            raise LoadError(_SYNTAX_ERROR.format(lexeme))
        if lexeme[0] == "[":
            class_depth += 1
        elif class_depth and lexeme == "]":
            class_depth -= 1
        elif lexeme[:2] in (r"\p", r"\P", r"\x") and "{" not in lexeme:
            lexeme = f"{lexeme[:2]}{{{lexeme[2:]}}}"
        elif not class_depth and lexeme[0] == "{" and lexeme[-1] in "+?":
            is_top_level = sum(previous[0] == "(" for previous in lexemes) == lexemes.count(")")
            ends_match = is_top_level and pattern[match.end() :][:1] in ("", "|")
            if "," not in lexeme or (lexeme[-1] == "+" and ends_match):
                lexeme = lexeme[:-1]  # The quantifier cannot backtrack, so its suffix is a no-op.
            elif lexeme[-1] == "+":
                raise LoadError(_SYNTAX_ERROR.format(lexeme))
        elif not class_depth:
            lexeme = _ANCHORS.get(lexeme, lexeme)
        lexemes.append(_CLASS_ESCAPES.get(lexeme, lexeme))
    return "".join(lexemes)
