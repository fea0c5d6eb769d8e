"""GGUF files. The vocabulary in their metadata becomes a pipeline with llama.cpp's results."""

from typing import Any

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion import builders
from tokenport.loading.conversion.builders import MARKER
from tokenport.loading.conversion.patterns import BERT_WORDS
from tokenport.loading.conversion.pieces import PieceList, PieceType, ScoredPiece
from tokenport.loading.formats import base
from tokenport.loading.formats.gguf import metadata, pre_tokenizers

_ROLE_KEYS = {role: role for role in ("bos", "eos", "eot", "eom", "mask")}
_ROLE_KEYS |= {"unk": "unknown", "sep": "seperator", "pad": "padding"}  # The format's spelling.
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "gpt2": {},
    "gemma4": {},
}
_FIM_FORMS = "<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>"
# llama.cpp treats these as control tokens, whatever their type in the file.
_CONTROL_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|flush|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>"),
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<turn|>", "<|tool_response>", "[e~["),
    *("<｜end▁of▁sentence｜>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|eot|>", "<|ifm|im_end|>"),
    *(f"<|plamo:{name}|>" for name in ("fim_prefix", "fim_middle", "fim_suffix", "file_separator")),
    *("<|repo_name|>", "<|file_sep|>", "<reponame>", "<|fim_repo|>", "<fim-repo>", "<REPO>"),
    *("▁<PRE>", "▁<SUF>", "▁<MID>", "<PRE>", "<SUF>", "<MID>", "<PAD>", "[PAD]"),
    *(form.format(name) for form in _FIM_FORMS for name in ("prefix", "middle", "suffix")),
}
# llama.cpp keeps the first code point of a decomposition, so Hangul also loses its vowels.
_ACCENTS = r"[\p{M}\x{1161}-\x{1175}\x{11A8}-\x{11C2}]"


def _read_file(file: base.VocabularyFile) -> base.LoadedPipeline:
    with base.wrap_errors(file.path):
        content = metadata.read_metadata_bytes(file.path)
    return base.convert_cached(file.path, lambda data: _GgufConverter(data).convert_file(), content)


FORMAT = base.FileFormat("a GGUF file", _read_file, rb"GGUF[\x00-\x09]", name_patterns=("*.gguf",))


class _GgufConverter:
    def __init__(self, content: bytes) -> None:
        self._metadata = metadata.MetadataParser(content).parse_values()
        if "tokenizer.ggml.model" not in self._metadata:
            raise LoadError("it has no tokenizer.ggml.model; of a split model, load the first file")
        self._model = self._get_text("tokenizer.ggml.model")
        if self._model not in _DEFAULT_IDS:
            known = ", ".join(_DEFAULT_IDS)
            raise LoadError(f"tokenizer.ggml.model {self._model[:50]!r} is not one of {known}")
        self._pre = "gemma4" if self._model == "gemma4" else self._get_text("tokenizer.ggml.pre")
        self._pieces, self._roles = PieceList(self._read_pieces()), {}
        for role, key in _ROLE_KEYS.items():
            token_id = self._get_value(f"{key}_token_id", _DEFAULT_IDS[self._model].get(role, -1))
            if 0 <= token_id < len(self._pieces):
                self._roles[f"{role}_token"] = self._pieces[token_id].text

    def convert_file(self) -> builders.Conversion:
        if self._model in ("llama", "t5"):
            pipeline = self._build_sentencepiece(is_unigram=self._model == "t5")
        else:
            pipeline = self._build_wordpiece() if self._model == "bert" else self._build_bpe()
        pipeline["added_tokens"] = added_tokens = self._build_added_tokens()
        layouts = builders.BERT_TEMPLATE if self._model == "bert" else self._build_layouts()
        pipeline["post_processor"] = builders.build_template(layouts, self._roles, self._pieces.ids)
        # A role would make a normal token special, and so change ids.
        contents = {token["content"] for token in added_tokens}
        config: Config = {role: token for role, token in self._roles.items() if token in contents}
        if self._model == "bert":
            config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        length = self._metadata.get(f"{self._get_text('general.architecture')}.context_length")
        if isinstance(length, int):
            config["model_max_length"] = length
        prefix = "tokenizer.chat_template."
        for key in self._metadata:
            if f"{key}.".startswith(prefix):
                entry = {"name": key[len(prefix) :] or "default", "template": self._get_text(key)}
                config.setdefault("chat_template", []).append(entry)
        return builders.Conversion(pipeline, config, {"vocab_size": len(self._pieces)})

    def _get_value(self, name: str, default: Any) -> Any:
        """The value of `tokenizer.ggml.<name>`, which must have the type of `default`."""
        if type(value := self._metadata.get(f"tokenizer.ggml.{name}", default)) is type(default):
            return value
        types = f"{type(default).__name__}, not {type(value).__name__}"
        raise LoadError(f"tokenizer.ggml.{name} must be of type {types}")

    def _get_text(self, key: str) -> str:
        return str(self._metadata.get(key, b""), "utf-8")

    def _read_pieces(self) -> list[ScoredPiece]:
        if not (tokens := self._get_value("tokens", [])):
            raise LoadError("it has no tokenizer.ggml.tokens")
        scores = self._get_value("scores", [0.0] * len(tokens))
        types = self._get_value("token_type", [PieceType.NORMAL] * len(tokens))
        if min(len(scores), len(types)) < len(tokens):
            raise LoadError(f"it has fewer scores or token types than its {len(tokens)} tokens")
        texts = [token.decode() or f"[EMPTY_{token_id}]" for token_id, token in enumerate(tokens)]
        forced = dict.fromkeys(_CONTROL_NAMES, PieceType.CONTROL)
        if self._pre == "flint":
            forced |= dict.fromkeys(("<|user|>", "<|observation|>"), PieceType.CONTROL)
        # In Gemma 4 and Beam, which have these tokens, `</s>` is an HTML tag.
        if "<|tool_response>" in texts or '<rfl:parameter name="' in texts:
            forced["</s>"] = PieceType.NORMAL
        pairs = zip(texts, types, strict=False)
        types = [old if old == PieceType.UNKNOWN else forced.get(text, old) for text, old in pairs]
        return list(map(ScoredPiece, texts, scores, types))

    def _build_sentencepiece(self, is_unigram: bool) -> Config:
        pieces, has_prefix = self._pieces, self._get_value("add_space_prefix", not is_unigram)
        signed_bytes = self._get_value("precompiled_charsmap", []) if is_unigram else []
        charsmap = bytes(byte & 0xFF for byte in signed_bytes)
        collapses_spaces = is_unigram and self._get_value("remove_extra_whitespaces", False)
        scheme = "always" if has_prefix or collapses_spaces else "never"
        normalizers, steps = pieces.build_steps(charsmap, collapses_spaces, scheme, is_unigram)
        if is_unigram and self._get_value("normalizer.nfc", False):
            normalizers.insert(0, {"type": "NFC"})
        model = pieces.build_unigram() if is_unigram else pieces.build_bpe(self._get_used_ids())
        decoder = builders.build_marker_decoder(strips_prefix=has_prefix)
        return builders.build_pipeline(model, normalizers, steps, decoder=decoder)

    def _build_bpe(self) -> Config:
        if (steps := pre_tokenizers.PRE_TOKENIZERS.get(pre := self._pre)) is None:
            state = f"{pre[:50]!r} is unknown" if pre else "is missing"
            raise LoadError(f"tokenizer.ggml.pre {state}, and it selects the pre-tokenizer")
        if "tokenizer.ggml.merges" not in self._metadata:
            raise LoadError("it has no tokenizer.ggml.merges")
        ids, merges = self._get_used_ids(), []
        # Of a repeated merge, llama.cpp uses the first and the reference the last.
        for merge in map(bytes.decode, dict.fromkeys(self._get_value("merges", []))):
            position = merge.find(" ", 1)
            merges.append((merge[:position], merge[position + 1 :]))
        model, prefix_steps = builders.build_bpe(ids, merges), self._build_prefix_steps()
        normalizers = pre_tokenizers.NORMALIZERS.get(pre, [])
        if pre in pre_tokenizers.CHARACTER_LEVEL:
            model["byte_fallback"] = True
            normalizers, steps = [builders.REPLACE_SPACES, *normalizers], prefix_steps + steps
            decoder = builders.build_marker_decoder(strips_prefix=bool(prefix_steps))
        elif pre == "soprano":
            model["unk_token"] = builders.get_role_token("unk", self._roles, ids)[0]
            decoder = builders.FUSE
        else:
            model["ignore_merges"] = pre in pre_tokenizers.IGNORE_MERGES
            steps, decoder = [*steps, builders.build_byte_level()], builders.build_byte_level()
        return builders.build_pipeline(model, normalizers, steps, decoder=decoder)

    def _build_prefix_steps(self) -> list[Config]:
        """The pre-tokenizers for `prepend_scheme`, which llama.cpp applies only to BPE."""
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        scheme = self._get_text(key) or "never"
        if scheme == "first" and self._pre in pre_tokenizers.CHARACTER_LEVEL:
            return [builders.build_metaspace(MARKER, scheme)]
        if scheme != "never" and (scheme, self._pre) != ("always", "mmbert"):
            raise LoadError(f"{key} {scheme[:50]!r} is not supported with pre {self._pre!r}")
        return []

    def _build_wordpiece(self) -> Config:
        ids = {}
        for token_id, (text, _, piece_type) in enumerate(self._pieces):
            # GGUF marks the first piece of a word, and WordPiece marks the others.
            is_bracketed = len(text) > 2 and text[0] + text[-1] == "[]"
            if piece_type == PieceType.NORMAL and not is_bracketed:
                text = text[1:] if text.startswith(MARKER) else f"##{text}"
            ids[text] = token_id
        lowercase = self._get_value("normalizer.lowercase", True)
        # BertNormalizer deletes these three characters, but llama.cpp treats them as whitespace.
        normalizers = [builders.build_replace(char, " ") for char in "\v\f\x85"]
        normalizers.append(builders.build_bert_normalizer(False, strip_accents=False, chinese=True))
        if self._get_value("normalizer.strip_accents", lowercase):
            normalizers += [{"type": "NFD"}, builders.build_replace(_ACCENTS, "", "Regex")]
        normalizers += [builders.LOWERCASE] * lowercase
        if "bos_token" in self._roles:
            self._roles["cls_token"] = self._roles["bos_token"]
        model = builders.build_wordpiece(ids, self._roles, builders.MAX_ID_COUNT)
        steps = [builders.build_split(BERT_WORDS, "Removed", invert=True)]
        return builders.build_pipeline(model, normalizers, steps, None, builders.WORDPIECE_DECODER)

    def _get_used_ids(self) -> dict[str, int]:
        """Omits the tokens that only pad the vocabulary to the size of the weights."""
        padding = {f"[PAD{n}]" for n, p in enumerate(self._pieces) if p.type == PieceType.UNUSED}
        return {text: n for text, n in self._pieces.ids.items() if text not in padding}

    def _build_added_tokens(self) -> list[Config]:
        name, tokens = self._get_text("general.name").lower(), []
        is_phi3 = "phi-3" in name or "phi3" in name
        lstrip_token = "[MASK]" if "modern-bert" in name else None
        strips_mask = self._get_text("general.architecture") in ("nomic-bert-moe", "jina-bert-v3")
        if strips_mask or self._pre.startswith(("jina-v2", "mmbert")):
            lstrip_token = "<mask>"
        for token_id, (text, _, piece_type) in enumerate(self._pieces):
            is_special = piece_type in (PieceType.UNKNOWN, PieceType.CONTROL)
            if is_special or piece_type == PieceType.USER_DEFINED:
                rstrip = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
                flags = {"lstrip": text == lstrip_token, "rstrip": rstrip}
                tokens.append(builders.build_added_token(token_id, text, is_special, **flags))
        return tokens

    def _build_layouts(self) -> tuple[str, str]:
        default_bos = self._model == "llama" or self._pre in pre_tokenizers.ADD_BOS
        adds_bos = self._get_value("add_bos_token", default_bos)
        adds_eos = self._get_value("add_eos_token", self._model == "t5")
        adds_sep = adds_bos and adds_eos and self._get_value("add_sep_token", False)
        if adds_sep and "sep_token" in self._roles:
            return "bos A eos", "bos A eos sep B eos"
        adds_bos |= self._pre in pre_tokenizers.ALWAYS_ADD_BOS
        return builders.build_bos_eos_layouts(adds_bos, adds_eos)
