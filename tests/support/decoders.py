"""A small vocabulary of edge-case tokens, and every type of decoder."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

TOKEN_STRINGS = [
    *["a", "##a", "##", "####", ".", "'", "' ", "n't", "do not", "x ."],
    *["▁", "▁a", "a▁b▁", "▁▁", " ", " a", "a</w>", "語", "\0", "long" * 30],
    *["Ġ", "Ġa", "è", "ªŀ", "ª", "ð", "Ł", "í", "ł", "ÿ", "À", "Ġ語"],
    *["<0x20>", "<0x41>", "<0xE8>", "<0xaa>", "<0x9E>", "<0xFF>", "<0x+A>", "<0xZZ>", "<0xE8>a"],
]
SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
IN_KERNEL = {
    "byte level": decoders.ByteLevel(),
    "wordpiece": decoders.WordPiece(),
    "wordpiece without clean-up": decoders.WordPiece(prefix="▁", cleanup=False),
    "metaspace": decoders.Metaspace(),
    "metaspace without a prefix": decoders.Metaspace("a", prepend_scheme="never"),
    "llama": decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    "gemma": decoders.Sequence(SENTENCEPIECE),
    "no byte tokens": decoders.Sequence([*SENTENCEPIECE[::2], decoders.Strip(" ", 1, 0)]),
    "byte level in a sequence": decoders.Sequence([decoders.ByteLevel()]),
    "none": None,
}
IN_REFERENCE = {
    "bpe": decoders.BPEDecoder(),
    "ctc": decoders.CTC(),
    "two spaces stripped": decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 2, 0)]),
}


def make_small_reference(decoder, token_strings=TOKEN_STRINGS):
    reference = Tokenizer(models.WordLevel({s: i for i, s in enumerate(token_strings)}, "a"))
    reference.normalizer = normalizers.Lowercase()
    reference.decoder = decoder
    reference.add_special_tokens(["<s>", ".", AddedToken("<END>", normalized=True)])
    reference.add_tokens(["Mixed Case", "é▁"])
    return reference


def get_bytewise_ids(reference):
    """Ids of partial characters, so that most rows of them are invalid UTF-8."""
    tokens = ["<0xE8>", "<0xaa>", "<0x9E>", "<0x20>", "<s>", "è", "ªŀ", "ð", "Ł", "í", "ł"]
    return list(map(reference.token_to_id, tokens))
