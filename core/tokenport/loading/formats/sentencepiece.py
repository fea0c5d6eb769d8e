"""SentencePiece model files, with the ids and template that a `transformers` class gives them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion import builders
from tokenport.loading.conversion.builders import Conversion
from tokenport.loading.conversion.pieces import PieceList, PieceType, ScoredPiece
from tokenport.loading.formats import base
from tokenport.loading.formats.base import FileFormat, VocabularySettings
from tokenport.runtime.extras import require_extra

_MISTRAL_PATTERN = "*.model.v[0-9]*"
_NAME_PATTERNS = "*.model", _MISTRAL_PATTERN
_FILE_SETS = (
    *("tokenizer.model", _MISTRAL_PATTERN, "spiece.model", "sentencepiece.bpe.model"),
    *("sentencepiece.model", "spm.model"),
)
_SIGNATURE = rb"(?s)\n.\n[\x01-\x40].{1,64}\x15"  # The protobuf tags of a piece and its fields.
_UNIGRAM, _BPE = 1, 2
# The score that `sentencepiece` gives a user-defined Unigram piece, for each byte after the first.
_USER_DEFINED_SCORE = 0.1
_FAIRSEQ_TEMPLATE = "bos A eos", "bos A eos eos B eos"
_MAX_EXTRA_IDS = 1 << 16


def _read_file(file: base.VocabularyFile) -> base.LoadedPipeline:
    arguments = file.read_bytes(), file.build_settings(), file.path.match(_MISTRAL_PATTERN)
    return base.convert_cached(file.path, _convert_file, *arguments)


FORMAT = FileFormat("a SentencePiece model", _read_file, _SIGNATURE, _NAME_PATTERNS, _FILE_SETS)


class _ClassLayout(NamedTuple):
    """What a class of `transformers` makes of a SentencePiece model."""

    pieces: list[ScoredPiece]  # In the order of their ids.
    template: tuple[str, str]
    normalizers: Sequence[Config] = ()
    pre_tokenizers: Sequence[Config] = ()


def _convert_file(content: bytes, settings: VocabularySettings, is_mistral: bool) -> Conversion:
    proto, roles = _parse_model(content)
    roles |= settings.roles
    spec, is_unigram = proto.normalizer_spec, proto.trainer_spec.model_type == _UNIGRAM
    file_pieces = [ScoredPiece(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    for index, (text, _, piece_type) in enumerate(file_pieces):
        if piece_type == PieceType.USER_DEFINED:
            score = _USER_DEFINED_SCORE * (len(text.encode()) - 1)
            file_pieces[index] = ScoredPiece(text, score, piece_type)
    layout = _apply_class(file_pieces, settings._replace(roles=roles), is_mistral)
    pieces = PieceList(layout.pieces)
    # BPE never merges across or within a user-defined piece, so it is equivalent to an added token.
    user_defined = [] if is_unigram else pieces.get_texts(PieceType.USER_DEFINED)
    scheme, collapses_spaces = "never", spec.remove_extra_whitespaces
    if spec.add_dummy_prefix and settings.get_flag("add_prefix_space", True):
        is_repeated = collapses_spaces or settings.get_flag("legacy")
        scheme = "always" if is_repeated and not user_defined else "first"
    charsmap, ids = spec.precompiled_charsmap, pieces.ids
    normalizers, pre_tokenizers = pieces.build_steps(charsmap, collapses_spaces, scheme, is_unigram)
    model = pieces.build_unigram() if is_unigram else pieces.build_bpe(ids)
    # `sentencepiece` would split such a piece again after merging it.
    if any(pieces[ids[a + b]].type == PieceType.UNUSED for a, b in model.get("merges", ())):
        raise LoadError("SentencePiece with merges that make unused pieces is not supported")
    special = pieces.get_texts(PieceType.UNKNOWN, PieceType.CONTROL)
    added = [builders.build_added_token(ids[text], text) for text in special]
    added += [builders.build_added_token(ids[t], t, False, normalized=True) for t in user_defined]
    steps = [*layout.normalizers, *normalizers], [*layout.pre_tokenizers, *pre_tokenizers]
    template = builders.build_template(layout.template, roles, settings.merge_added_tokens(ids))
    decoder = builders.build_marker_decoder(strips_prefix=scheme != "never")
    pipeline = builders.build_pipeline(model, *steps, template, decoder, added)
    # `sentencepiece` never matches a special token in text; only a `transformers` class does.
    flags = {"split_special_tokens": True} if settings.tokenizer_class is None else {}
    return Conversion(pipeline, roles | flags)


def _parse_model(content: bytes) -> tuple[Any, dict[str, str]]:
    """Returns the `ModelProto` and its special tokens by role."""
    with require_extra("formats", "Reading a SentencePiece model"):
        from google.protobuf.message import DecodeError
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    except DecodeError:
        proto = None
    # These fields follow the pieces, so a file that is truncated between two pieces lacks them.
    if proto is None or not (proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise LoadError("not a complete SentencePiece model; it is truncated or corrupt")
    try:
        processor = SentencePieceProcessor(model_proto=content)
    except RuntimeError as error:
        raise LoadError(f"sentencepiece cannot read it: {' '.join(str(error).split())}") from None
    for feature, is_used in {
        "a word or character model": proto.trainer_spec.model_type not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": proto.trainer_spec.treat_whitespace_as_suffix,
        "unescaped whitespace": not proto.normalizer_spec.escape_whitespaces,
        "a denormalizer": proto.denormalizer_spec.precompiled_charsmap,
    }.items():
        if is_used:
            raise LoadError(f"SentencePiece with {feature} is not supported")
    ids = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    return proto, {f"{role}_token": processor.id_to_piece(n) for role, n in ids.items() if n >= 0}


def _apply_class(
    pieces: list[ScoredPiece], settings: VocabularySettings, is_mistral: bool
) -> _ClassLayout:
    def make_special(*roles: str) -> list[ScoredPiece]:
        types = {role: PieceType.UNKNOWN if role == "unk" else PieceType.CONTROL for role in roles}
        return [ScoredPiece(settings.roles[f"{role}_token"], type=types[role]) for role in roles]

    match settings.tokenizer_class:
        case None | "PreTrainedTokenizer" | "TokenizersBackend" | "SentencePieceBackend":
            return _build_generic_layout(pieces, settings, adds_bos=is_mistral)
        case "LlamaTokenizer" | "CodeLlamaTokenizer" | "GemmaTokenizer" | "MistralCommonBackend":
            return _build_generic_layout(pieces, settings, adds_bos=True)
        case "T5Tokenizer" | "MT5Tokenizer":
            extra_count = min(settings.tokenizer_config.get("extra_ids", 100), _MAX_EXTRA_IDS)
            extras = [ScoredPiece(f"<extra_id_{index}>") for index in reversed(range(extra_count))]
            return _ClassLayout(pieces + extras, ("A eos", "A eos B eos"))
        case "XLMRobertaTokenizer":
            shifted = make_special("bos", "pad", "eos", "unk") + pieces[3:] + make_special("mask")
            return _ClassLayout(shifted, _FAIRSEQ_TEMPLATE)
        case "CamembertTokenizer":
            bos, eos, unk = (ScoredPiece(f"{name}NOTUSED") for name in ("<s>", "</s>", "<unk>"))
            shifted = [bos, *make_special("pad"), eos, *make_special("unk"), unk, *pieces[1:]]
            return _ClassLayout(shifted + make_special("mask"), _FAIRSEQ_TEMPLATE)
        case "AlbertTokenizer":
            return _ClassLayout(pieces, builders.BERT_TEMPLATE, _build_folding(settings, True))
        case "XLNetTokenizer":
            template = "A sep cls:2", "A sep B:1 sep:1 cls:2"
            return _ClassLayout(pieces, template, _build_folding(settings, lowercase=False))
        case "BigBirdTokenizer":
            return _ClassLayout(pieces, builders.BERT_TEMPLATE)
        case "DebertaV2Tokenizer":
            lowercase = [builders.LOWERCASE] * settings.get_flag("do_lower_case")
            punctuation = [{"type": "Punctuation"}] * settings.get_flag("split_by_punct")
            return _ClassLayout(pieces, builders.BERT_TEMPLATE, lowercase, punctuation)
    cause = f"tokenizer_class {settings.tokenizer_class!r} is not supported"
    advice = "load the file without its config files for sentencepiece's ids"
    raise LoadError(f"{cause} for a SentencePiece model; use as_transformers, or {advice}")


def _build_generic_layout(
    pieces: list[ScoredPiece], settings: VocabularySettings, adds_bos: bool
) -> _ClassLayout:
    """An added token may rename a reserved piece, as Mistral's config renames `[control_8]`."""
    texts, renamed = {piece.text for piece in pieces}, list(pieces)
    for index, text in settings.get_added_tokens().items():
        is_reserved = 0 <= index < len(pieces) and pieces[index].type != PieceType.NORMAL
        if is_reserved and text not in texts:
            renamed[index] = pieces[index]._replace(text=text)
    flags = settings.get_flag("add_bos_token", adds_bos), settings.get_flag("add_eos_token")
    return _ClassLayout(renamed, builders.build_bos_eos_layouts(*flags))


def _build_folding(settings: VocabularySettings, lowercase: bool) -> list[Config]:
    """The normalizers for quotes, accents and case. `lowercase` is the class's default."""
    steps = [builders.build_replace("``", '"'), builders.build_replace("''", '"')]
    if not settings.get_flag("keep_accents"):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    return steps + [builders.LOWERCASE] * settings.get_flag("do_lower_case", lowercase)
