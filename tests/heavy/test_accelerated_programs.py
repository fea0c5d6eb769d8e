"""Real programs give the same results with `accelerate` as without, and do run in kernels."""

import pickle

import datasets
import pytest
import torch
from langchain_text_splitters import RecursiveCharacterTextSplitter
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    DataCollatorWithPadding,
    TextIteratorStreamer,
    TokenizersBackend,
    pipeline,
)

from tokenport import Tokenizer, accelerate, patch_transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STORY = (
    "The tide came in over the flats at dawn, and the gulls 🐦 followed it. " * 6
    + "Zoë Müller, who works for Siemens in Hamburg, kept the lighthouse until 1987. "
    + "Nobody has lived there since.\n\nThe lamp still turns. " * 4
)


@pytest.fixture(autouse=True)
def without_and_with(monkeypatch):
    """Runs a program twice. The second time, a call that is handed back to the backend fails."""
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", vars(AutoTokenizer)["from_pretrained"])

    def run(program):
        expected = program(lambda tokenizer: tokenizer)
        monkeypatch.setattr(TokenizersBackend, "_encode_plus", None)
        assert program(accelerate) == expected
        return expected

    return run


def test_question_answering(without_and_with):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = AutoModelForQuestionAnswering.from_pretrained(name)

    def program(wrap):
        tokenizer = wrap(AutoTokenizer.from_pretrained(name))
        windows = {"max_length": 64, "stride": 24, "return_overflowing_tokens": True}
        inputs = tokenizer(
            "Who kept the lighthouse?",
            STORY,
            truncation="only_second",
            padding="max_length",
            return_offsets_mapping=True,
            return_tensors="pt",
            **windows,
        )
        offsets = inputs.pop("offset_mapping")
        samples = inputs.pop("overflow_to_sample_mapping").tolist()
        outside = torch.tensor(
            [[s != 1 for s in inputs.sequence_ids(i)] for i in range(len(samples))]
        )
        output = model(**inputs)
        starts, ends = (x.masked_fill(outside, -1e4) for x in output.to_tuple())
        row = int((starts.amax(1) + ends.amax(1)).argmax())
        start, end = offsets[row, starts[row].argmax(), 0], offsets[row, ends[row].argmax(), 1]
        token = inputs.char_to_token(row, int(start), 1)
        return STORY[start:end], samples, token, inputs.token_to_chars(row, token)

    assert without_and_with(program)[0] == "Zoë Müller"


@pytest.mark.parametrize("options", [{"aggregation_strategy": "first", "stride": 8}, {}])
def test_named_entities(without_and_with, options):
    name = "dslim/bert-base-NER"

    def program(wrap):
        tokenizer = wrap(AutoTokenizer.from_pretrained(name, model_max_length=48))
        recognize = pipeline("ner", name, tokenizer=tokenizer, **options)
        return recognize([STORY[400:], "Ada lives in Paris."], batch_size=2)

    assert "Paris" in [entity["word"] for entity in without_and_with(program)[1]]


def test_sentence_transformers(without_and_with):
    def program(wrap):
        if wrap is accelerate:
            patch_transformers()
        vectors = SentenceTransformer(MINILM).encode(["Hi", STORY * 3, "海"])
        ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
        scores = ranker.predict([("Who kept it?", STORY), ("Who kept it?", "No.")])
        return vectors.tolist(), scores.tolist()

    without_and_with(program)


def test_generating_with_a_streamer(without_and_with):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def program(wrap):
        tokenizer = wrap(AutoTokenizer.from_pretrained(name))
        chat = [{"role": "user", "content": "What is an owl 🦉?"}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        ids = model.generate(**inputs, streamer=streamer, max_new_tokens=12, do_sample=False)
        return list(streamer), tokenizer.batch_decode(ids)

    assert "owl" in "".join(without_and_with(program)[0])


def test_torch_tensors_are_decoded():
    tokenizer, ids = Tokenizer.load(MINILM), torch.tensor([[7592, 7632], [2088, 102]]).T
    assert tokenizer.decode(ids) == ["hello world", "hi"]
    stream = tokenizer.decode_stream(ids[1])
    assert [stream.step(ids[0, 0]), stream.step(ids[0])] == [" hello", " hello world"]


def test_a_collator_over_a_mapped_dataset(without_and_with):
    def program(wrap):
        tokenizer = wrap(AutoTokenizer.from_pretrained(MINILM))
        rows = datasets.Dataset.from_dict({"text": STORY.split(". ")}).map(
            lambda batch: tokenizer(batch["text"], truncation=True),
            batched=True,
            num_proc=2,
            remove_columns="text",
        )
        collate = pickle.loads(
            pickle.dumps(DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8))
        )
        loader = torch.utils.data.DataLoader(rows, 4, collate_fn=collate)
        return [{name: (t.dtype, t.tolist()) for name, t in batch.items()} for batch in loader]

    without_and_with(program)


def test_datasets_can_cache_by_an_accelerated_tokenizer():
    first, second = (accelerate(AutoTokenizer.from_pretrained(MINILM)) for _ in range(2))
    first("It has been used.")
    assert datasets.fingerprint.Hasher.hash(first) == datasets.fingerprint.Hasher.hash(second)


def test_langchain_splitter(without_and_with):
    def program(wrap):
        tokenizer = wrap(AutoTokenizer.from_pretrained(MINILM))
        splitter = RecursiveCharacterTextSplitter.from_huggingface_tokenizer(
            tokenizer, chunk_size=30, chunk_overlap=5
        )
        return splitter.split_text(STORY)

    assert len(without_and_with(program)) > 5
