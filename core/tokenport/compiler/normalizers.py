"""Compiles the `normalizer` of a `tokenizer.json`.

Each stage's `derive_rule` maps a boundary rule for its output to one for its input. For an input
character, `lasts` and `firsts` give the characters that its output can end and start with.
"""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tokenport.compiler import arrays, unicode_tables
from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, UnsupportedError, build_mask
from tokenport.compiler.boundaries import rules
from tokenport.compiler.boundaries.rules import ANYTHING, UNSAFE, BoundaryRule, Outcome
from tokenport.compiler.models.byte_level import BYTE_TO_CHAR
from tokenport.compiler.patterns.automaton import build_automaton
from tokenport.compiler.patterns.syntax import Node, read_pattern
from tokenport.compiler.stage import CompiledStage
from tokenport.jit import I64
from tokenport.kernels import tables
from tokenport.kernels.normalizers import normal_forms, precompiled, rewrites
from tokenport.kernels.tables import BYTE_LEVEL, MAP, NORMAL_FORM, PRECOMPILED, REPLACE, STRIP


def compile_normalizer(config: Mapping[str, Any]) -> Iterator[CompiledStage]:
    match config["type"]:
        case "BertNormalizer":
            yield from _compile_bert(config)
        case "NFC" | "NFD" | "NFKC" | "NFKD" as form:
            yield _compile_normal_form(form)
        case "Lowercase" | "StripAccents" | "Nmt" as name:
            yield compile_map(unicode_tables.find_changed_chars(name))
        case "Precompiled":
            yield _compile_precompiled(config["precompiled_charsmap"])
        case "Replace" if len(char := config["pattern"].get("String", "")) == 1:
            yield compile_map({ord(char): config["content"]})
        case "Replace":
            yield _compile_replace(read_pattern(config["pattern"]), config["content"])
        case "Strip":
            yield _compile_strip(config["strip_left"], config["strip_right"])
        case "ByteLevel":
            yield compile_byte_level()
        case "Prepend" if config["prepend"]:
            yield compile_prefix(config["prepend"], rewrites.UNLESS_CONTINUED)
        case other:
            raise UnsupportedError(f"the normalizer {other}")


def _compile_bert(config: Mapping[str, Any]) -> Iterator[CompiledStage]:
    cleaning = {flag: config[flag] for flag in ("clean_text", "handle_chinese_chars")}
    strips = config["lowercase"] if config["strip_accents"] is None else config["strip_accents"]
    folding = {"strip_accents": strips, "lowercase": config["lowercase"]}
    disabled = dict.fromkeys([*cleaning, *folding], False)
    find_changes = partial(unicode_tables.find_changed_chars, "BertNormalizer", **disabled)
    if any(cleaning.values()):
        yield compile_map(find_changes(**cleaning))
    if strips:
        yield _compile_normal_form("NFD")
    if any(folding.values()):
        yield compile_map(find_changes(**folding))


def compile_map(changes: Mapping[int, str]) -> CompiledStage:
    """A stage that replaces each code point in `changes` by its string."""
    distinct = dict.fromkeys(changes.values())
    pointers, pool = arrays.build_string_pool(distinct)
    pointer_of = dict(zip(distinct, pointers, strict=True))
    chars = np.zeros(CODE_POINT_COUNT, np.int32)
    chars[list(changes)] = [pointer_of[text] for text in changes.values()]

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        lasts = {code: frozenset(map(ord, text[-1:])) for code, text in changes.items()}
        firsts = {code: frozenset(map(ord, text[:1])) for code, text in changes.items()}
        return rule.invert_rewrite(lasts, firsts)

    return CompiledStage(MAP, chars != 0, derive_rule, 0, arrays.build_char_map(chars), pool)


def compile_byte_level() -> CompiledStage:
    byte_chars, codes = arrays.to_code_points("".join(BYTE_TO_CHAR)), np.arange(CODE_POINT_COUNT)

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        lasts = byte_chars[np.where(codes < 0x80, codes, 0x80 | (codes & 0x3F))]
        firsts = byte_chars[rules.compute_lead_bytes()]
        return replace(rule, rows=rule.rows[lasts], columns=rule.columns[firsts])

    return CompiledStage(BYTE_LEVEL, None, derive_rule, data=byte_chars)


def _compile_strip(strips_left: bool, strips_right: bool) -> CompiledStage:
    whitespace = unicode_tables.find_whitespace()
    mode = (rewrites.STRIP_LEFT * strips_left) | (rewrites.STRIP_RIGHT * strips_right)

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        return replace(rule & ~BoundaryRule.from_masks(whitespace, None), needs_left=True)

    return CompiledStage(STRIP, whitespace, derive_rule, mode, arrays.build_char_map(whitespace))


def compile_prefix(prefix: str, mode: int) -> CompiledStage:
    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        if mode == rewrites.IF_ABSENT:  # A segment counts as a pre-token, so it must have `prefix`.
            return rule & BoundaryRule.from_masks(None, build_mask([ord(prefix)]))
        return replace(rule, needs_left=True) if mode == rewrites.UNLESS_CONTINUED else rule

    return CompiledStage(tables.PREFIX, None, derive_rule, mode, data=arrays.to_code_points(prefix))


def _compile_replace(pattern: Node, content: str) -> CompiledStage:
    automaton = build_automaton(pattern)
    classes, class_count = automaton.classes, automaton.transitions.shape[1]
    may_stay = automaton.may_be_unmatched()[classes]

    def list_outcomes(codes: I64, may_change: Mask, replacement: str) -> dict[int, Outcome]:
        replaced, changed = frozenset(map(ord, replacement)), codes[may_change[classes[codes]]]
        optional = changed[may_stay[changed]].tolist() if replaced else []
        outcomes = dict.fromkeys(changed.tolist(), replaced)
        return outcomes | {code: replaced | {code} for code in optional}

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        # A pattern may match a million characters, so use one example of each equivalence class.
        groups = rules.refine_classes(rules.refine_classes(classes, rule.rows)[0], rule.columns)[0]
        examples = np.unique(groups, return_index=True)[1]
        lasts = list_outcomes(examples, automaton.may_be_inside(), content[-1:])
        firsts = list_outcomes(examples, automaton.may_begin(), content[:1])
        rule = rule.invert_rewrite(lasts, firsts)
        rows, columns = rule.rows[examples][groups], rule.columns[examples][groups]
        uncrossed = BoundaryRule(classes, classes, automaton.find_uncrossed_pairs())
        return replace(rule, rows=rows, columns=columns) & uncrossed

    triggers, chars = automaton.may_begin()[classes], arrays.build_char_map(classes)
    data = np.concatenate([automaton.pack_table(), arrays.to_code_points(content)])
    return CompiledStage(REPLACE, triggers, derive_rule, len(content), chars, data, class_count)


def _compile_normal_form(form: str) -> CompiledStage:
    composes, classes = form.endswith("C"), unicode_tables.find_combining_classes()
    decomposed, changed = map(unicode_tables.find_changed_chars, (form[:-1] + "D", form))
    composites = unicode_tables.find_composites() if composes else {}
    # These can compose with, or move before, the previous character.
    combining = classes.keys() | {second for _, second in composites}
    combining |= {code for code, parts in decomposed.items() if ord(parts[0]) in combining}

    values = np.zeros(CODE_POINT_COUNT, np.int32)
    pointers, pool = arrays.build_string_pool(decomposed.values())
    values[list(decomposed)] = np.array(pointers) << normal_forms.POINTER_SHIFT
    values[list(classes)] |= np.array(list(classes.values()), np.int32)
    needs_normalization = build_mask([*changed, *(second for _, second in composites)])
    values[needs_normalization] |= normal_forms.NEEDS_NORMALIZATION

    lasts = {code: frozenset({ord(text[-1])}) for code, text in changed.items()}
    tails = (ord(parts[-1]) for code, parts in decomposed.items() if code in combining)
    lasts |= dict.fromkeys(combining, frozenset({*combining, *tails, *composites.values()}))
    bases = {code: ord(parts[0]) for code, parts in decomposed.items()}
    families: dict[int, set[int]] = {}  # Each base character, and its composites.
    for code in composites.values():
        families.setdefault(bases[code], {bases[code]}).add(code)
    firsts = {base: frozenset(family) for base, family in families.items()}
    firsts |= {code: firsts.get(base, frozenset({base})) for code, base in bases.items()}
    firsts |= dict.fromkeys(combining, UNSAFE)
    derive_rule = partial(BoundaryRule.invert_rewrite, lasts=lasts, firsts=firsts)

    triggers = needs_normalization | build_mask(classes)
    pairs = {chr(first) + chr(second): code for (first, second), code in composites.items()}
    chars, table = arrays.build_char_map(values), arrays.build_trie(pairs)
    return CompiledStage(NORMAL_FORM, triggers, derive_rule, composes, chars, pool, table=table)


def _read_charsmap(charsmap: bytes) -> Iterator[tuple[str, str]]:
    """Walks SentencePiece's double array, to the shortest keys that fit in a short grapheme."""
    trie_bytes = int.from_bytes(charsmap[:4], "little")
    units = np.frombuffer(charsmap, "<u4", trie_bytes // 4, 4).astype(np.int64)
    values, offsets = charsmap[4 + trie_bytes :], (units >> 10) << ((units & 512) >> 6)
    labels, all_bytes = units & 0x800000FF, np.arange(1, 256)
    pending = [(b"", int(offsets[0]))]
    while pending:
        prefix, base = pending.pop()
        for byte in all_bytes[labels[base ^ all_bytes] == all_bytes].tolist():
            key, node = prefix + bytes([byte]), base ^ byte
            children = node ^ int(offsets[node])
            if units[node] & 256:
                start = int(units[children]) & 0x7FFFFFFF
                yield key.decode(), values[start : values.index(0, start)].decode()
            elif len(key) < precompiled.MAX_GRAPHEME_BYTES:
                pending.append((key, children))


def _compile_precompiled(charsmap: str) -> CompiledStage:
    try:
        entries = dict(_read_charsmap(base64.b64decode(charsmap)))
    except (IndexError, ValueError) as error:
        raise UnsupportedError("a Precompiled normalizer with a malformed table") from error
    flags, heads = unicode_tables.find_grapheme_flags(), [ord(key[0]) for key in entries]
    deleted = [key for key, value in entries.items() if not value]
    if (flags[heads] & precompiled.PREPEND).any() or any(len(key) > 1 for key in deleted):
        raise UnsupportedError("a Precompiled rule that deletes a sequence or starts with Prepend")
    pointers, pool = arrays.build_string_pool(entries.values())
    flags[heads] |= precompiled.STARTS_KEY

    def map_flagged(bits: int, outcome: Outcome) -> dict[int, Outcome]:
        return dict.fromkeys(np.flatnonzero(flags & bits).tolist(), outcome)

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        starts: dict[int, set[int]] = {}
        lasts: dict[int, Outcome] = {}
        for head, (key, value) in zip(heads, entries.items(), strict=True):
            starts.setdefault(head, {head} if len(key) > 1 else set()).update(map(ord, value[:1]))
            if len(key) == 1:
                lasts[head] = frozenset(map(ord, value[-1:]))
        # The last character of a short grapheme is replaced together with the rest of it.
        lasts |= {ord("\n"): ANYTHING} | map_flagged(precompiled.ATTACHES, ANYTHING)
        # A deletion changes the alignment of the previous character, and where the text starts.
        deletions = dict.fromkeys(map(ord, deleted), UNSAFE)
        lasts |= deletions | map_flagged(precompiled.PREPEND, UNSAFE)
        # Hangul ends count too, as no table says whether a vowel beyond the basic plane joins.
        may_join = (0b1110 << precompiled.FOLLOWS_SHIFT) | (0b1110 << precompiled.ENDS_SHIFT)
        may_join |= precompiled.ATTACHES | precompiled.PICTOGRAPH | precompiled.CONSONANT
        firsts = {code: frozenset(start) for code, start in starts.items()}
        rule = rule.invert_rewrite(lasts, firsts | deletions | map_flagged(may_join, UNSAFE))
        return rule & ~BoundaryRule.from_masks(build_mask([ord("\r")]), build_mask([ord("\n")]))

    triggers, chars = build_mask(ord(key[-1]) for key in entries), arrays.build_char_map(flags)
    trie = arrays.build_trie(dict(zip(entries, pointers, strict=True)))
    return CompiledStage(PRECOMPILED, triggers, derive_rule, 0, chars, pool, 0, trie, rules=entries)
