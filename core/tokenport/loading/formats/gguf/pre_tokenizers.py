"""llama.cpp's pre-tokenizers and related settings for each value of `tokenizer.ggml.pre`.

They can differ from the vendor's. For example, these patterns distinguish case only in ASCII.
"""

from functools import partial

from tokenport.loading.config_files import Config
from tokenport.loading.conversion import builders, patterns
from tokenport.loading.conversion.builders import MARKER, build_replace, build_split
from tokenport.loading.conversion.patterns import DIGIT, GPT2, PREFIX, SPACES, SYMBOLS, THREE_DIGITS

_CONTRACTION = r"'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])"
_SUFFIX, _DIGITS, _LETTERS = f"(?:{_CONTRACTION})?", r"\p{N}+", r"\p{L}\p{M}"
_LLAMA3 = patterns.build_word_pattern(THREE_DIGITS, _CONTRACTION)
_QWEN2 = patterns.build_word_pattern(DIGIT, _CONTRACTION)
_QWEN35 = rf"{_CONTRACTION}|{PREFIX}[{_LETTERS}]+|\p{{N}}| ?[^\s{_LETTERS}\p{{N}}]+[\r\n]*|{SPACES}"
_build_cased = partial(patterns.build_cased_pattern, f"{_LETTERS}&&[^a-z]", f"{_LETTERS}&&[^A-Z]")
_build_uncased = partial(patterns.build_cased_pattern, _LETTERS, _LETTERS, _SUFFIX)
_GPT4O = _build_cased(_SUFFIX, THREE_DIGITS)
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_LINES = r"[^\n]+|\n+"
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK3 = rf"{_DEEPSEEK_WORDS}[\r\n]*|{SPACES}"
_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_CASED = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+"
)
_DEEPSEEK_LLM = [r"[\r\n]", _DEEPSEEK_CASED, r"\s?[!-/:-~！-／：-～‘-‟、。]+", r"\s+\z"]
_KIMI_HAN = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}"
    r"\x{2F800}-\x{2FA1F}"
)
_KIMI = (
    rf"[{_KIMI_HAN}]+|{PREFIX}[\p{{L}}&&[^{_KIMI_HAN}]]+{_SUFFIX}"
    rf"|{THREE_DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"
)
# Groups digits from the right: this splits off the leading remainder, and a later step the rest.
_THOUSANDS = r"(?:\p{N}{3})+(?!\p{N})"
_THOUSANDS_SPLIT = build_split(rf"[^\S\r\n]?{_THOUSANDS}", "MergedWithNext")
_YOUTU_SCRIPTS = rf"[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{_HAN_AND_KANA}"
_FLINT = rf"{PREFIX}[{_LETTERS}]+{_SUFFIX}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
_EXAONE_WORD = rf"{_CONTRACTION}|{PREFIX}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
_K2_WORD = rf"{_CONTRACTION}|'ſ|{PREFIX}[{_LETTERS}\x{{200C}}\x{{200D}}]+"
_CHAMELEON_TAGS = "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z"
_LINE_MARKER = builders.build_metaspace(MARKER, "always", split=True)
_LLAMA3_NAMES = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano"

# Keys list names, separated by spaces. A string is the pattern of a Split step.
_STEPS: dict[str, list[str | Config]] = {
    "default": [r"[\p{P}$+<=>^~|]+", GPT2, _DIGITS, "[0-9]{3}"],
    "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum modern-bert "
    "jina-v1-en jina-v2-code roberta-bpe exaone4 mpt olmo jais trillion granite-docling": [GPT2],
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": [DIGIT, GPT2],
    "falcon": [r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"],
    f"{_LLAMA3_NAMES} dbrx smaug-bpe chatglm-bpe glm4 glm5": [_LLAMA3],
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe domyn-edge": [_QWEN2],
    "qwen35": [_QWEN35],
    "laguna": [_LINES, _QWEN2],
    "minicpm5": [THREE_DIGITS, patterns.build_word_pattern(_DIGITS, _CONTRACTION)],
    "seed-coder": [rf"{_CONTRACTION}|{PREFIX}\p{{L}}+|\p{{N}}|{SYMBOLS}|{SPACES}"],
    "ufakzeka": [rf"{PREFIX}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"],
    "exaone-moe": [rf"{_EXAONE_WORD}|\p{{N}}|{SYMBOLS}[\r\n/]?|{SPACES}"],
    "k2-horizon": [rf"{_K2_WORD}|{THREE_DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"],
    "gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 granite-embed-multi-97m": [_GPT4O],
    "flint": [THREE_DIGITS, _HAN_AND_KANA, _FLINT],
    "zonos3": [rf"{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)"],
    "soprano": [DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"],
    "tiny_aya cohere2moe": [_THOUSANDS_SPLIT, _build_uncased(THREE_DIGITS)],
    "youtu": [_YOUTU_SCRIPTS, _build_uncased(DIGIT)],
    "tekken pixtral nemotron-3.5-embed": [_build_cased("", DIGIT)],
    "tekken-num3": [_build_cased("", _DIGITS), _THOUSANDS, THREE_DIGITS],
    "kimi-k2": [_KIMI],
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": [THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3],
    "spark2_5": [THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|\s+(?!\S)|\s+", DIGIT],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, DIGIT],
    "deepseek-llm": [*_DEEPSEEK_LLM, _DEEPSEEK_SCRIPTS, _DIGITS],
    "bloom poro-chat gpt3-finnish": [_BLOOM],
    "viking": [_BLOOM, DIGIT],
    "chameleon": [*_CHAMELEON_TAGS, r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2],
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": [r"\n+"],
    # Each line starts with a marker; the last step removes those added to runs of newlines.
    "mmbert": [r"\n+", _LINE_MARKER, build_split(rf"{MARKER}(?=\n)", "Removed")],
}
PRE_TOKENIZERS = {
    name: [build_split(step) if isinstance(step, str) else step for step in steps]
    for names, steps in _STEPS.items()
    for name in names.split()
}
NORMALIZERS: dict[str, list[Config]] = {
    "nemotron-3.5-embed": [build_replace(f"{bracket}\u200c", bracket) for bracket in "[<"],
    "soprano": [build_replace(r"\s+", " ", "Regex"), builders.LOWERCASE],
}

_TEKKEN_NAMES = "tekken", "tekken-num3", "pixtral", "nemotron-3.5-embed"
IGNORE_MERGES = {*_LLAMA3_NAMES.split(), *_TEKKEN_NAMES, "minicpm5", "youtu", "glm4", "glm5"}
IGNORE_MERGES |= {"granite-embed-multi-97m", "inkling2"}
ADD_BOS = (*_LLAMA3_NAMES.split(), *_TEKKEN_NAMES, "chameleon")  # `add_bos_token` defaults to true.
ALWAYS_ADD_BOS = ("gemma4", "granite-embed-multi-311m")
# BPE over characters; for every other name it is byte-level.
CHARACTER_LEVEL = (*ALWAYS_ADD_BOS, "sarvam-moe", "domyn-small", "mmbert")
