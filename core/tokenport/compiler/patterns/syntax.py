"""Parses the subset of Oniguruma's syntax that a DFA can match. The reference has validated it."""

import re
from dataclasses import dataclass

from tokenport.compiler.arrays import Mask, UnsupportedError, build_mask
from tokenport.compiler.unicode_tables import find_regex_chars


@dataclass(frozen=True, eq=False)
class CharSet:
    mask: Mask


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Alternation:
    options: tuple["Node", ...]  # By priority.


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    min_count: int
    max_count: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Lookahead:
    chars: CharSet
    at_end: bool  # Whether it also matches at the end of the text.


Node = CharSet | Concatenation | Alternation | Repeat | Lookahead

_ESCAPE = re.compile(
    r"\\(?:[pP]\{\^?[\w ]+\}|x\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[sSdDwWhHfv])"
)
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_CLASS_LEXEME = re.compile(r"(?s)\[\^?(?P<empty>\])?|\\?.")
_GROUP = re.compile(r"\((\?:|\?i:|\?=|\?!|(?![?*]))")
_QUANTIFIER = re.compile(r"([?*+])([?+]?)|\{(?=,?\d)(\d*)(,?)(\d*)\}(\??)", re.ASCII)
_BOUNDS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
# Without regard to case, these pairs also match a single character, such as a ligature.
_FOLDED_PAIRS = re.compile("s[st]|f[fil]", re.IGNORECASE)
_MAX_REPEAT_COUNT, _MAX_DEPTH = 200, 30


def read_pattern(config: dict[str, str]) -> Node:
    """Parses the `pattern` field of a Split or a Replace."""
    return parse_pattern(config["Regex"]) if "Regex" in config else build_literal(config["String"])


def parse_pattern(pattern: str) -> Node:
    parser = _PatternParser(pattern)
    node = parser.parse_alternation(ignore_case=False, depth=0)
    if parser.position < len(pattern):
        raise parser.build_error()
    return node


def build_literal(text: str) -> Node:
    chars = {char: CharSet(build_mask([ord(char)])) for char in set(text)}
    return Concatenation(tuple(chars[char] for char in text))


def can_be_empty(node: Node) -> bool:
    match node:
        case Concatenation(parts):
            return all(map(can_be_empty, parts))
        case Alternation(options):
            return any(map(can_be_empty, options))
        case Repeat(body, min_count):
            return min_count == 0 or can_be_empty(body)
    return isinstance(node, Lookahead)


class _PatternParser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.position = pattern, 0
        self._sets: dict[tuple[str, bool], CharSet] = {}

    def build_error(self) -> UnsupportedError:
        return UnsupportedError(f"the pattern {self.pattern!r}, near position {self.position}")

    def _consume_regex(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if match := token.match(self.pattern, self.position):
            self.position = match.end()
        return match

    def _consume_text(self, text: str) -> bool:
        is_present = self.pattern.startswith(text, self.position)
        self.position += is_present * len(text)
        return is_present

    def parse_alternation(self, ignore_case: bool, depth: int) -> Node:
        options = [self._parse_concatenation(ignore_case, depth)]
        while self._consume_text("|"):
            options.append(self._parse_concatenation(ignore_case, depth))
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _parse_concatenation(self, ignore_case: bool, depth: int) -> Node:
        parts: list[Node] = []
        while not self._is_at_end():
            node = self._parse_atom(ignore_case, depth)
            while quantifier := self._consume_regex(_QUANTIFIER):
                node = self._parse_repeat(node, quantifier, ignore_case)
            parts.append(node)
            if isinstance(node, Repeat) and node.max_count is None and not node.lazy and depth == 0:
                self._skip_redundant_lookahead(node.body)
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _is_at_end(self) -> bool:
        return self.position >= len(self.pattern) or self.pattern[self.position] in "|)"

    def _skip_redundant_lookahead(self, repeated: Node) -> None:
        """Skips the `(?!ab)` of `(?:ab)+(?!ab)` at the end of a match, where it always succeeds."""
        start = self.position
        negated = self._consume_text("(?!") and self.parse_alternation(ignore_case=False, depth=1)
        if not (negated == repeated and self._consume_text(")") and self._is_at_end()):
            self.position = start

    def _parse_repeat(self, body: Node, quantifier: re.Match[str], ignore_case: bool) -> Node:
        sign, modifier, min_digits, comma, max_digits, lazy = quantifier.groups()
        if can_be_empty(body):
            raise self.build_error()
        if sign is None:
            low = int(min_digits or 0)
            high = (int(max_digits) if max_digits else None) if comma else low
            is_supported = not ignore_case and (comma or not lazy) and (high is None or low <= high)
            if not is_supported or max(low, high or 0) > _MAX_REPEAT_COUNT:
                raise self.build_error()
            return Repeat(body, low, high, bool(lazy))
        if modifier != "+":
            return Repeat(body, *_BOUNDS[sign], lazy=modifier == "?")
        if not isinstance(body, CharSet):
            raise self.build_error()
        stop = Lookahead(CharSet(~body.mask), at_end=True)  # A possessive repeat never backtracks.
        if sign == "?":
            return Alternation((body, stop))
        return Concatenation((Repeat(body, *_BOUNDS[sign]), stop))

    def _parse_atom(self, ignore_case: bool, depth: int) -> Node:
        start = self.position
        if group := self._consume_regex(_GROUP):
            return self._parse_group(group[1], ignore_case, depth)
        if self._consume_text("$"):
            return Lookahead(CharSet(build_mask([ord("\n")])), at_end=True)
        if self._consume_text("\\z"):
            return Lookahead(CharSet(build_mask([])), at_end=True)
        if self._consume_regex(_ESCAPE) or self._consume_text(".") or self._skip_class():
            return self._get_char_set(self.pattern[start : self.position], None, ignore_case)
        escaped = self._consume_text("\\")
        char = self.pattern[self.position : self.position + 1]
        if escaped and char in _CONTROL_ESCAPES:
            char = _CONTROL_ESCAPES[char]
        elif not char or (char.isalnum() if escaped else char in "^(?*+{"):
            raise self.build_error()
        self.position += 1
        return self._get_char_set(self.pattern[start : self.position], char, ignore_case)

    def _parse_group(self, prefix: str, ignore_case: bool, depth: int) -> Node:
        if depth > _MAX_DEPTH or (ignore_case and prefix not in ("?=", "?!")):
            raise self.build_error()
        start = self.position
        body = self.parse_alternation(ignore_case or prefix == "?i:", depth + 1)
        folds = prefix == "?i:" and _FOLDED_PAIRS.search(self.pattern, start, self.position)
        if folds or not self._consume_text(")"):
            raise self.build_error()
        if prefix not in ("?=", "?!"):
            return body
        if not isinstance(body, CharSet):
            raise self.build_error()
        return Lookahead(body if prefix == "?=" else CharSet(~body.mask), at_end=prefix == "?!")

    def _skip_class(self) -> bool:
        if not self.pattern.startswith("[", self.position):
            return False
        depth = 0
        while (lexeme := self._consume_regex(_CLASS_LEXEME)) and not lexeme["empty"]:
            depth += lexeme[0].startswith("[") - (lexeme[0] == "]")
            if not depth:
                return True
        raise self.build_error()

    def _get_char_set(self, source: str, char: str | None, ignore_case: bool) -> CharSet:
        if (source, ignore_case) not in self._sets:
            if char is not None and (not ignore_case or (char.isascii() and not char.isalpha())):
                mask = build_mask([ord(char)])
            elif not ignore_case:
                mask = find_regex_chars(source)
            elif re.fullmatch(r"[A-Za-z]|\[[A-Za-z]+\]", source):
                mask = find_regex_chars(f"(?i:{source})")
            else:
                raise self.build_error()
            self._sets[source, ignore_case] = CharSet(mask)
        return self._sets[source, ignore_case]
