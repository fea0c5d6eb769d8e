"""Small models, and a function that saves one with a test's config files."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def make_byte_level_tokenizer(*special):
    """A small GPT-2: 256 bytes, `Ġa` and then `<|endoftext|>`, which is 257."""
    words = [*ALPHABET, "Ġa", "<|endoftext|>", *special]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({word: n for n, word in enumerate(words)}, [("Ġ", "a")])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *special])
    return tokenizer


def make_llama_tokenizer(prefix=True, legacy=False):
    """With `legacy`, the normalizer replaces spaces, as in the files of Llama 2."""
    words = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        scheme = "first" if prefix else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * prefix)
    tokenizer.add_special_tokens(words[:3])
    return tokenizer


def make_unigram_tokenizer():
    """A small XLM-R, with the ids 0 to 8."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [(token, 0.0) for token in special] + [("▁a", -1.0), ("▁", -2.0), ("a", -3.0)]
    tokenizer = tokenizers.Tokenizer(models.Unigram([*pieces, ("b", -4.0)], unk_id=3))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), False)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    return tokenizer


def make_added_token(content, special=False, **flags):
    """An entry of `added_tokens_decoder`."""
    default_flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, **default_flags, "special": special, **flags}


def write_model(directory, tokenizer, **files):
    """Each keyword names a JSON file."""
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory
