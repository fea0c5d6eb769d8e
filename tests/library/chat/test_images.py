import base64
import io
import itertools
import json
import pickle
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from tests.support.images import (
    QWEN_CONFIG,
    SMOLVLM,
    create_image_file,
    create_small_model,
    make_size_part,
    make_url_part,
    to_data_url,
)
from tokenport import (
    InvalidRequestError,
    LimitError,
    Tokenizer,
    encode_files,
    supervisor,
)
from tokenport.chat import Chat
from tokenport.chat.images import files
from tokenport.chat.images.processors import find_processor
from tokenport.chat.images.reader import MAX_IMAGES

MARKER = "<|image_pad|>"
PNG = create_image_file(96, 64)  # 6 tokens
SIZES = [(1280, 720), (1920, 1080), (640, 480), (224, 224), (1, 1), (3000, 16)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory = create_small_model(tmp_path_factory.mktemp("vision"))
    return Tokenizer.load(directory, device="cpu", memo_bytes=1 << 20)


def make_conversation(*parts):
    return [{"role": "user", "content": list(parts)}]


def make_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def find_marker_runs(tokenizer, rows):
    """Returns the expected `image_spans`, if no two images are adjacent."""
    (marker_id,), runs = tokenizer.token_ids([MARKER]), []
    for row, ids in enumerate(rows):
        edges = np.flatnonzero(np.diff(np.concatenate([[0], ids == marker_id, [0]])))
        runs += [[row, start, stop - start] for start, stop in edges.reshape(-1, 2).tolist()]
    return runs


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        (
            "Qwen2VL",
            {"patch_size": 16, "min_pixels": 65536, "max_pixels": 16777216},
            [880, 2040, 300, 64, 64, 110],
        ),
        ("Qwen2VL", {"min_pixels": 3136, "max_pixels": 12845056}, [1196, 2691, 391, 64, 4, 107]),
        ("Gemma4", {}, [264, 264, 266, 256, 256, 229]),
        ("Glm5Next", {}, [1196, 2691, 414, 64, 16, 108]),
    ],
)
def test_counts_equal_those_of_transformers(name, settings, expected):
    expand_marker = find_processor({"image_processor_type": f"{name}ImageProcessor"})[2]
    assert [expand_marker(settings, *size)[1] for size in SIZES] == expected


def test_hub_model_has_its_image_settings_also_after_pickling():
    tokenizer = pickle.loads(pickle.dumps(Tokenizer.load(SMOLVLM, device="cpu")))
    batch = tokenizer.encode_chat([make_conversation(make_size_part(*size)) for size in SIZES])
    assert batch["image_spans"][:, 2].tolist() == [862, 862, 862, 1127, 1127, 332]
    _, start, count = batch["image_spans"][0]
    (text,) = tokenizer.decode([batch.rows()[0][start : start + count]], False)
    assert text.startswith("<fake_token_around_image><row_1_col_1><image>")
    assert text.endswith(
        "\n\n<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"
    )


@pytest.mark.parametrize(
    "part",
    [
        make_url_part(PNG),
        make_size_part(96, 64),
        {"type": "image", "image": PNG},
        {"type": "image", "image": {"bytes": PNG, "path": "ferry.png"}},
        {"type": "image", "image": Image.new("RGB", (96, 64))},
        {"type": "image", "url": to_data_url(PNG)},
        {"type": "image", "image": None, "width": 96, "height": 64},
        {"type": "input_image", "image_url": to_data_url(PNG)},
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(PNG).decode()}},
    ],
)
def test_every_form_of_part_gives_the_expanded_prompt(tokenizer, part):
    messages = make_conversation("A", part, "B")
    batch = tokenizer.encode_chat(messages, return_offsets_mapping=True)
    assert tokenizer.decode(batch, False) == [f"<|im_start|>user\nA{MARKER * 6}B<|im_end|>"]
    assert batch["image_spans"].tolist() == [[0, 7, 6]]
    assert tokenizer.count_chat(messages).counts.tolist() == [15]
    (prompt,) = tokenizer.render_chat(messages)
    assert [prompt[a:b] for a, b in batch["offset_mapping"][6:14]] == ["A", *[MARKER] * 6, "B"]
    assert messages == make_conversation("A", part, "B")


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"])
def test_header_is_read_without_decoding_pixels(file_format, monkeypatch):
    has_exif = file_format not in ("GIF", "BMP")
    data = [create_image_file(30, 20, file_format, orientation=value) for value in (None, 3, 6)]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded pixels"))
    sizes = [files.read_header(file)[:2] for file in data]
    assert sizes == [(30, 20), (30, 20), (20, 30) if has_exif else (30, 20)]


def test_png_orientation_is_found_in_xmp_and_after_the_pixels():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="8"/>')
    assert files.read_header(create_image_file(96, 64, pnginfo=info))[:2] == (64, 96)
    (exif := Image.Exif())[0x0112] = 5
    data = PNG[:-12] + make_png_chunk(b"eXIf", exif.tobytes()[6:]) + PNG[-12:]
    assert Image.open(io.BytesIO(data)).getexif()[0x0112] == 5
    assert files.read_header(data)[:2] == (64, 96)
    data = PNG[:-12] + make_png_chunk(b"tEXt", b"exif\0" + exif.tobytes()) + PNG[-12:]
    assert files.read_header(data)[:2] == (64, 96)


def test_only_opaque_rgb_is_hashed_as_unconverted():
    cases = {}, {"transparency": (0, 0, 0)}, {"mode": "RGBA"}, {"mode": "L"}, {"mode": "P"}
    flags = [files.read_header(create_image_file(8, 8, **options))[2] for options in cases]
    assert flags == [True, False, False, False, False]
    assert files.compute_hash(b"abc", True, "m").startswith("content:8a84889a5cd634662d1f5353a2")
    assert files.compute_hash(b"abc", False, "m").startswith("content:1addcdeae2cdaaba915bbd1e91")


def test_base64_is_decoded_strictly_across_blocks():
    data = random.Random(0).randbytes(600_000)
    assert files.decode_base64(to_data_url(data)) == data
    with pytest.raises(InvalidRequestError, match="after padding"):
        files.decode_base64("A" * (files._BLOCK_LENGTH - 1) + "=AAAA")


WEBP = create_image_file(8, 8, "WEBP", save_all=True, append_images=[Image.new("RGB", (8, 8), 255)])
HUGE_WEBP = WEBP[:24] + 2 * (19999).to_bytes(3, "little") + WEBP[30:]
HUGE_PNG = PNG[:8] + make_png_chunk(b"IHDR", struct.pack(">II5B", 20000, 20000, 8, 2, 0, 0, 0))


@pytest.mark.parametrize(
    ("part", "error_class", "message"),
    [
        (make_url_part("data:image/png;base64,AA*A"), InvalidRequestError, "not valid base64"),
        (make_url_part("data:image/png;base64,AAé="), InvalidRequestError, "not valid base64"),
        (make_url_part("data:image/png;base64,AA==AAAA"), InvalidRequestError, "not valid base64"),
        (make_url_part(b"some text"), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(b""), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(PNG[:20]), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(b"\xff\xd8\xff" + b"\xff" * 10**6), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(b"GIF89a"), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(b"GIF8 is not a signature"), InvalidRequestError, "not a valid JPEG"),
        (make_url_part(HUGE_WEBP), LimitError, "400000000 pixels.* 178956970"),
        (make_url_part("https://example.invalid/a.png"), InvalidRequestError, "never fetched"),
        (make_url_part("data:image/png,abc"), InvalidRequestError, "base64"),
        (make_url_part(HUGE_PNG), LimitError, "20000 x 20000 pixels .* 178956970"),
        (make_size_part(10**5000, 1), InvalidRequestError, "width and height from 1"),
        (make_size_part(0, 5), InvalidRequestError, "width and height from 1"),
        (make_size_part(True, 5.0), InvalidRequestError, "width and height from 1"),
        (make_size_part(201, 1), InvalidRequestError, "201 x 1 .* aspect ratio of 200"),
        ({"type": "image", "image": 5}, InvalidRequestError, "needs a data URL"),
        ({"type": "video_url", "video_url": {}}, InvalidRequestError, "video"),
        ({"type": "input_audio", "input_audio": {}}, InvalidRequestError, "audio"),
    ],
    ids=itertools.count(),
)
def test_invalid_image_is_rejected_with_its_field(tokenizer, part, error_class, message):
    with pytest.raises(error_class, match=message) as caught:
        tokenizer.count_chat([make_conversation("A"), make_conversation("A", part)])
    suffix = "" if "image" in part["type"] else ".type"
    assert caught.value.field == f"messages[1][0].content[1]{suffix}"


def test_image_count_is_limited(tokenizer):
    parts = [make_size_part(32, 32)] * MAX_IMAGES
    assert len(tokenizer.encode_chat(make_conversation(*parts))["image_spans"]) == MAX_IMAGES
    with pytest.raises(LimitError, match=r"messages\[1\].content\[0\]: .*1025 images.* 1024"):
        tokenizer.count_chat(make_conversation(*parts) + make_conversation(make_url_part("?")))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "processor: none"),
        ({"image_processor_type": "PixtralImageProcessor"}, "not supported .*: Pixtral"),
        (QWEN_CONFIG | {"do_resize": False}, "not supported"),
        (QWEN_CONFIG | {"patch_size": "16"}, "settings are invalid"),
        (QWEN_CONFIG | {"size": {"shortest_edge": -1}, "patch_size": 999}, "settings are invalid"),
        ({"image_processor_type": "Gemma4ImageProcessor"}, "not supported"),
        ([], "processor: none"),
    ],
)
def test_model_with_unsupported_processor_rejects_only_images(tmp_path, config, message):
    tokenizer = Tokenizer.load(create_small_model(tmp_path, config), device="cpu", memo_bytes=0)
    assert "image_spans" not in tokenizer.encode_chat(make_conversation("A"))
    with pytest.raises(InvalidRequestError, match=rf"messages\[0\].content\[0\]: .*{message}"):
        tokenizer.encode_chat(make_conversation(make_url_part(PNG)))


@pytest.mark.parametrize("name", ["processor_config.json", "preprocessor_config.json"])
def test_invalid_processor_file_is_logged_and_text_is_served(tmp_path, caplog, name):
    (create_small_model(tmp_path) / name).write_text("{")
    tokenizer = Tokenizer.load(tmp_path, device="cpu", memo_bytes=0)
    assert f"{name}: not valid JSON" in caplog.text
    assert tokenizer.count_chat(make_conversation("A")).counts.tolist() == [8]


def test_expansion_is_reserved_before_it_is_allocated(tokenizer, monkeypatch):
    def reject_large_reservation(byte_count):
        if byte_count >= 4 * 16384:
            raise LimitError("too much memory")

    monkeypatch.setattr(np, "repeat", lambda *_: pytest.fail("expanded"))
    context_token = supervisor.set(reject_large_reservation)
    try:
        with pytest.raises(LimitError, match="too much memory"):
            tokenizer.count_chat(make_conversation(make_size_part(8192, 8192)))
    finally:
        supervisor.reset(context_token)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_injected_marker_stays_text(tokenizer, role):
    messages = [{"role": role, "content": MARKER}, *make_conversation(make_size_part(96, 64))]
    batch = tokenizer.encode_chat(messages)
    assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, batch.rows())
    assert batch["image_spans"][:, 2].tolist() == [6]
    with pytest.raises(InvalidRequestError, match="2 image markers for 1 images"):
        tokenizer.encode_chat(messages, split_special_tokens=False)


def test_vllm_expands_the_first_marker_even_if_injected(tokenizer):
    request = {"messages": make_conversation(f"{MARKER}A", make_url_part(PNG))}
    batch = Chat(tokenizer.encoder).prepare_as_vllm(request, "chat", {}).encode()
    assert tokenizer.decode(batch, False) == [f"<|im_start|>user\n{MARKER * 6}A{MARKER}<|im_end|>"]


def test_template_for_strings_gets_placeholders_only_from_vllm(tokenizer):
    chat = Chat(tokenizer.encoder, "{{ '' + messages[0].content }}")
    messages = make_conversation("A", make_url_part(PNG))
    texts = chat.prepare_as_vllm({"messages": messages}, "chat", {}).texts
    assert texts == [f"<|vision_start|>{MARKER}<|vision_end|>\nA"]
    with pytest.raises(InvalidRequestError, match="0 image markers for 1 images"):
        chat.prepare(messages, {}).count()


def generate_conversation(generator):
    parts = []
    for _ in range(generator.randrange(4)):
        parts += (
            "abcdefgh"[: generator.randint(1, 8)],
            make_size_part(32 * generator.randint(1, 9), 32),
        )
    return make_conversation(*parts, "xyz")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padding_side", [None, "left", "right"])
def test_truncation_retains_the_most_tokens_that_split_no_image(tokenizer, side, padding_side):
    generator = random.Random(1)
    conversations = [generate_conversation(generator) for _ in range(12)]
    full_rows, (marker_id,) = (
        tokenizer.encode_chat(conversations).rows(),
        tokenizer.token_ids([MARKER]),
    )
    step = -1 if side == "left" else 1
    options = {"truncation_side": side, "padding": bool(padding_side), "padding_side": padding_side}
    for limit in range(1, 50, 3):
        batch = tokenizer.encode_chat(
            conversations, max_length=limit + 1, add_special_tokens=True, **options
        )
        assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, batch.rows())
        assert batch["truncated"].tolist() == [len(row) > limit for row in full_rows]
        for full, row, mask in zip(
            full_rows, batch.rows(), batch.rows("attention_mask"), strict=True
        ):
            ids, length = full.tolist()[::step], limit
            while ids[length - 1 : length + 1] == [marker_id] * 2:
                length -= 1
            assert row[mask == 1][1:].tolist() == ids[:length][::step]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("stride", [0, 3, 8])
def test_windows_cover_every_token_and_split_no_image(tokenizer, side, stride):
    generator = random.Random(2)
    conversations = [generate_conversation(generator) for _ in range(12)]
    options = {"return_overflowing_tokens": True, "stride": stride, "truncation_side": side}
    options |= {"return_offsets_mapping": True, "padding": True, "padding_side": "left"}
    full = tokenizer.encode_chat(conversations, return_offsets_mapping=True)
    for limit in (9, 10, 14, 100):
        batch = tokenizer.encode_chat(conversations, max_length=limit, **options)
        samples = batch["overflow_to_sample_mapping"]
        assert batch["input_ids"].shape[1] <= limit
        assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, batch.rows())
        counts = tokenizer.count_chat(conversations, max_length=limit, **options)
        assert counts.windows.tolist() == np.bincount(samples).tolist()
        for row, start, count in batch["image_spans"]:
            offset = batch["offset_mapping"][row, start, 0]
            assert count == (full.rows("offset_mapping")[samples[row]][:, 0] == offset).sum()
        for sample, conversation in enumerate(conversations):
            offsets = batch["offset_mapping"][samples == sample]
            assert {*offsets[..., 1].flat} - {0} == {*full.rows("offset_mapping")[sample][:, 1]}
            if len(conversation[0]["content"]) == 1:  # Other rows' images change nothing.
                alone = tokenizer.encode_chat(conversation, max_length=limit, **options)
                assert (offsets[:, -alone["input_ids"].shape[1] :] == alone["offset_mapping"]).all()


def test_image_longer_than_a_window_is_an_error(tokenizer):
    messages = make_conversation(make_size_part(320, 32))
    options = {"max_length": 9, "return_overflowing_tokens": True}
    assert tokenizer.count_chat(messages, **options).windows.tolist() == [0]
    with pytest.raises(InvalidRequestError, match=r"messages: an image has 10 tokens.* holds 9"):
        tokenizer.encode_chat(messages, **options)
    with pytest.raises(InvalidRequestError, match=r"messages: has 17 tokens, more than max_length"):
        tokenizer.encode_chat(messages, max_length=9, truncation=False)


def test_dropping_messages_counts_the_expanded_images(tokenizer):
    messages = []
    for width in (3200, 32, 1600, 640, 64):
        messages += make_conversation(make_size_part(width, 32), "Q")
        messages.append({"role": "assistant", "content": "A"})
    messages += make_conversation("Q")
    for dropped_count in range(0, len(messages), 2):
        expected = tokenizer.encode_chat(messages[dropped_count:])
        length = len(expected["input_ids"])
        for limit in (length, length + 20):
            batch = tokenizer.encode_chat(messages, truncation="messages", max_length=limit)
            assert batch["dropped_messages"].tolist() == [dropped_count]
            assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, expected.rows())


def test_every_part_of_a_dataset_has_image_spans(tokenizer, tmp_path):
    rows = [make_conversation("A"), make_conversation(make_size_part(64, 32))]
    paths = [tmp_path / "text.jsonl", tmp_path / "mixed.jsonl"]
    for path, conversations in zip(paths, (rows[:1], rows), strict=True):
        path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in conversations))
    encode_files(tokenizer, paths, tmp_path / "output", column="messages", drop=["messages"])
    tables = map(pq.read_table, sorted((tmp_path / "output").glob("*.parquet")))
    assert sorted(pa.concat_tables(tables)["image_spans"].to_pylist()) == [[], [], [[6, 2]]]


def test_arrow_table_lists_the_spans_of_each_row(tokenizer):
    image = make_size_part(64, 32)
    batch = tokenizer.encode_chat([make_conversation("A"), make_conversation(image, image)])
    assert batch.to_arrow()["image_spans"].to_pylist() == [[], [[6, 2], [8, 2]]]


AGENT_MESSAGES = [
    *make_conversation(make_size_part(960, 32), "Q"),
    {"role": "assistant", "content": "Yes"},
    *make_conversation(make_size_part(96, 32), f"{MARKER}<|im_end|>"),
    {"role": "assistant", "content": "No"},
    *make_conversation("Q", make_size_part(64, 32)),
]
OPENS = {"chat_template_kwargs": {"opens": True}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "Yes<|im_end|>No<|im_end|>"),
        ({"truncation": "messages", "max_length": 90}, "No<|im_end|>"),
        ({"max_length": 100, "truncation_side": "left"}, "Yes<|im_end|>No<|im_end|>"),
        (
            {"max_length": 31, "return_overflowing_tokens": True, "padding": True},
            "Yes<|im_end|>No<|im_end|>",
        ),
    ],
)
def test_assistant_masks_stay_aligned_with_expanded_images(tokenizer, options, expected):
    batch = tokenizer.encode_chat(
        AGENT_MESSAGES, return_assistant_tokens_mask=True, **OPENS, **options
    )
    assert tokenizer.decode([batch["input_ids"][batch["assistant_masks"] == 1]], False) == [
        expected
    ]
    assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, batch.rows())


def test_sampled_prefix_shifts_the_spans_of_later_images(tokenizer):
    prompt = tokenizer.encode_chat(AGENT_MESSAGES[:3], **OPENS)["input_ids"].tolist()
    sampled = prompt + tokenizer.token_ids([*"Never", "<|im_end|>"])
    batch = tokenizer.encode_chat(AGENT_MESSAGES, required_prefix_token_ids=sampled, **OPENS)
    assert batch["input_ids"][: len(sampled)].tolist() == sampled
    assert batch["image_spans"].tolist() == find_marker_runs(tokenizer, batch.rows())
    assert batch["image_spans"][:, 2].tolist() == [30, 3, 2]
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\]: .*required_prefix"):
        tokenizer.encode_chat(AGENT_MESSAGES, required_prefix_token_ids=sampled[9:], **OPENS)
