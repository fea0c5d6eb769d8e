"""`vocab.txt`, and `vocab.json` with `merges.txt`. The configured class determines the pipeline."""

from collections.abc import Collection, Mapping

from tokenport.errors import LoadError
from tokenport.loading.classes import get_model_type
from tokenport.loading.config_files import Config, has_entry, parse_json_object
from tokenport.loading.conversion import builders, patterns
from tokenport.loading.conversion.builders import Conversion, build_byte_level, build_replace
from tokenport.loading.formats import base
from tokenport.loading.formats.base import VocabularySettings

_BERT_CLASSES = (
    *("Bert", "ConvBert", "DistilBert", "DPRContextEncoder", "DPRQuestionEncoder", "Electra"),
    *("LayoutLM", "Lxmert", "MobileBert", "SqueezeBert", "Funnel", "MPNet"),
)
_ROBERTA_CLASSES = ("Roberta", "Bart", "LED", "Longformer", "Mvp")
_GPT2_CLASSES = ("GPT2", "CodeGen", "GPTNeoX", "Qwen2", "CLIP", "Deberta", "Whisper")
_FUNNEL_TEMPLATE = "cls:2 A sep", "cls:2 A sep B:1 sep:1"
_MAX_OPERAND_LENGTH = 256  # Bounds the search for the two operands of a missing merge.
_DEFAULT_VOCAB_SIZE, _DEFAULT_ID_OF_THE = 30522, 1996  # Both are those of bert-base-uncased.


def _read_wordpiece(file: base.VocabularyFile) -> base.LoadedPipeline:
    text = file.read_text()
    return base.convert_cached(file.path, _convert_wordpiece, text, file.build_settings())


def _read_bpe(file: base.VocabularyFile) -> base.LoadedPipeline:
    path, text, merges_text = file.path, file.read_text(), None
    if has_entry(merges_path := path.with_name("merges.txt")):
        merges_text = file._replace(path=merges_path).read_text()
    elif get_model_type(file.configs.config) == "marian" or has_entry(path.with_name("source.spm")):
        raise LoadError(f"{path}: Marian tokenizers (source.spm, target.spm) are not supported")
    return base.convert_cached(path, _convert_bpe, text, merges_text, file.build_settings())


WORDPIECE_FORMAT = base.FileFormat(
    "a list of tokens", _read_wordpiece, b"", ("vocab.txt",), ("vocab.txt",), is_text=True
)
# The second is the fallback, for which the error from `_read_bpe` names the missing file.
_BPE_FILE_SETS = ("vocab.json merges.txt",), ("vocab.json",)
BPE_FORMAT = base.FileFormat(
    "a JSON file", _read_bpe, base.JSON_SIGNATURE, ("vocab.json",), *_BPE_FILE_SETS, is_text=True
)


def _convert_wordpiece(text: str, settings: VocabularySettings) -> Conversion:
    class_name = _get_class_name(settings, _BERT_CLASSES)
    lines = text.removesuffix("\n").split("\n")
    vocabulary = {line.rstrip(): token_id for token_id, line in enumerate(lines)}
    expected_count = settings.vocab_size or max(settings.get_added_tokens(), default=-1) + 1
    # Models such as PubMedBERT keep BertConfig's default size for a smaller, custom vocabulary.
    is_custom = text.endswith("\n") and vocabulary.get("the") != _DEFAULT_ID_OF_THE
    if settings.vocab_size == _DEFAULT_VOCAB_SIZE and is_custom:
        settings = settings._replace(may_have_unused_ids=True)
    settings.check_token_count(len(lines), expected_count, text.endswith("\n"))
    roles, ids = settings.roles, settings.merge_added_tokens(vocabulary)
    if class_name == "MPNet":
        processor = _build_roberta_processor(roles, ids, trim_offsets=True, add_prefix_space=False)
    else:
        layouts = _FUNNEL_TEMPLATE if class_name == "Funnel" else builders.BERT_TEMPLATE
        processor = builders.build_template(layouts, roles, ids)
    flags = ("do_lower_case", True), ("strip_accents", None), ("tokenize_chinese_chars", True)
    normalizer = builders.build_bert_normalizer(*(settings.get_flag(*flag) for flag in flags))
    model, steps = builders.build_wordpiece(vocabulary, roles), [{"type": "BertPreTokenizer"}]
    decoder = builders.WORDPIECE_DECODER
    return Conversion(builders.build_pipeline(model, [normalizer], steps, processor, decoder))


def _convert_bpe(text: str, merges_text: str | None, settings: VocabularySettings) -> Conversion:
    vocabulary = parse_json_object("vocab.json", text)
    class_name = _get_class_name(settings, _ROBERTA_CLASSES + _GPT2_CLASSES)
    if merges_text is None:
        raise LoadError(f"{settings.tokenizer_class} also needs merges.txt, which is missing")
    if not all(type(token_id) is int for token_id in vocabulary.values()):
        raise LoadError("not a vocabulary, where each token's value is its id")
    merges = _parse_merges(merges_text)
    _check_merges(merges, vocabulary, settings)
    add_prefix_space = settings.get_flag("add_prefix_space")
    model = builders.build_bpe(vocabulary, merges)
    normalizers = [{"type": "NFC"}] if class_name in ("GPTNeoX", "Qwen2", "CLIP") else []
    steps, decoders = [build_byte_level(add_prefix_space, use_regex=True)], [build_byte_level()]
    if class_name == "Qwen2":
        steps = [builders.build_split(patterns.QWEN), build_byte_level(add_prefix_space)]
    elif class_name == "CLIP":
        unk_token = builders.get_role_token("unk", settings.roles, vocabulary)[0]
        model |= {"end_of_word_suffix": "</w>", "unk_token": unk_token}
        normalizers += [build_replace(r"\s+", " ", "Regex"), builders.LOWERCASE]
        decoders += [build_replace("</w>", " "), build_replace(r" \z", "", "Regex")]
        word_split = builders.build_split(patterns.CLIP, "Removed", invert=True)
        steps = [word_split, build_byte_level(use_regex=True)]
    processor = _build_bpe_processor(class_name, settings, settings.merge_added_tokens(vocabulary))
    decoder = builders.build_sequence("decoders", decoders)
    return Conversion(builders.build_pipeline(model, normalizers, steps, processor, decoder))


def _get_class_name(settings: VocabularySettings, supported: Collection[str]) -> str:
    """The configured class without its suffix `Tokenizer`, which must be one of `supported`."""
    if settings.tokenizer_class is None:
        cause = "a vocabulary file does not specify its pre-tokenizer"
        advice = "set tokenizer_class in a tokenizer_config.json in its directory"
        raise LoadError(f"{cause}; {advice}, or add the model's config.json")
    if (class_name := settings.tokenizer_class.removesuffix("Tokenizer")) not in supported:
        cause = f"tokenizer_class {settings.tokenizer_class!r} is not supported for this file"
        names = ", ".join(f"{name}Tokenizer" for name in supported)
        raise LoadError(f"{cause}; use as_transformers, or one of {names}")
    return class_name


def _parse_merges(text: str) -> list[list[str]]:
    merges = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.startswith("#version"):
            merges.append(line.strip(" ").split(" "))
            if len(merges[-1]) != 2:
                raise LoadError(f"line {line_number} of merges.txt is not two tokens")
    return merges


def _check_merges(
    merges: list[list[str]], vocabulary: Config, settings: VocabularySettings
) -> None:
    """Detects truncation: the first merge that it removes joins two tokens that are reachable."""
    merged = {left + right: vocabulary.get(left + right, -1) for left, right in merges}
    reachable = {*merged, *(token for token in vocabulary if len(token.removesuffix("</w>")) == 1)}
    unreachable = vocabulary.keys() - reachable - {*settings.get_added_tokens().values()}
    ids = list(merged.values())
    # If merges make consecutive ids, the first removed one makes the next id.
    if len(ids) > 1 and ids == list(range(ids[0], ids[0] + len(ids))):
        unreachable = {token for token in unreachable if vocabulary[token] == ids[-1] + 1}
    for token in sorted(unreachable - {*settings.roles.values()}, key=vocabulary.__getitem__):
        indexes = range(1, min(len(token), _MAX_OPERAND_LENGTH))
        if any(token[:index] in reachable and token[index:] in reachable for index in indexes):
            cause = f"none of its {len(merges)} merges makes token {vocabulary[token]}"
            advice = "if it is complete, use as_transformers"
            raise LoadError(f"merges.txt is probably truncated: {cause}, {token!r:.40}; {advice}")


def _build_bpe_processor(class_name: str, settings: VocabularySettings, ids: Config) -> Config:
    roles, get_flag = settings.roles, settings.get_flag
    if class_name in _ROBERTA_CLASSES:
        trims, adds_space = get_flag("trim_offsets", True), get_flag("add_prefix_space")
        return _build_roberta_processor(roles, ids, trim_offsets=trims, add_prefix_space=adds_space)
    if class_name == "CLIP":
        roles = {"cls_token": roles["bos_token"], "sep_token": roles["eos_token"]}
        return _build_roberta_processor(roles, ids, trim_offsets=False, add_prefix_space=False)
    if class_name == "Deberta":
        return builders.build_template(("cls A sep", "cls A sep sep B sep"), roles, ids)
    flags = (get_flag(f"add_{role}") and role in roles for role in ("bos_token", "eos_token"))
    return builders.build_template(builders.build_bos_eos_layouts(*flags), roles, ids)


def _build_roberta_processor(roles: Mapping[str, str], ids: Config, **flags: bool) -> Config:
    tokens = {role: builders.get_role_token(role, roles, ids) for role in ("sep", "cls")}
    return {"type": "RobertaProcessing", **tokens, **flags}
