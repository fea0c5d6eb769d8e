"""Image token counts against the processors of `transformers`, on random sizes."""

import io
import random

import pytest
import transformers
from PIL import Image
from transformers.image_utils import load_image

from tests.support.images import (
    SMOLVLM,
    create_image_file,
    create_small_model,
    make_size_part,
    to_data_url,
)
from tokenport import InvalidRequestError, Tokenizer

QWEN_SIZE = {"shortest_edge": 65536, "longest_edge": 1048576}
FAMILIES = [
    ("Qwen2VLImageProcessor", {"patch_size": 16, "size": QWEN_SIZE}),
    ("Qwen2VLImageProcessor", {"min_pixels": 3136, "max_pixels": 12845056}),
    ("Gemma4ImageProcessor", {}),
    ("Gemma4ImageProcessor", {"max_soft_tokens": 70}),
    ("Glm5NextImageProcessor", {}),
    ("Glm5NextImageProcessor", {"max_image_tokens": 500}),
]
TILES = [(2048, 512), (1456, 364), (1536, 384), (512, 512)]


def generate_sizes(count, max_side):
    generator = random.Random(count)
    return [[round(max_side ** generator.random()) for _ in "wh"] for _ in range(count)]


def generate_files(count, max_side):
    generator = random.Random(0)
    for size in generate_sizes(count, max_side):
        file_format, orientation = generator.choice(["JPEG", "PNG"]), generator.randint(0, 8)
        yield create_image_file(*size, file_format, "L", orientation)


def load_pair(directory, name, settings):
    """Returns a function that counts the markers for a part, and the reference's processor."""
    marker = {"Qwen": "<|image_pad|>", "Idef": "<image>"}.get(name[:4], "<|image|>")
    processor = getattr(transformers, name)(**settings)
    directory = create_small_model(directory, processor.to_dict() | {"image_seq_len": 1}, marker)
    tokenizer = Tokenizer.load(directory, device="cpu", memo_bytes=1 << 20)
    (marker_id,) = tokenizer.token_ids([marker])

    def count_markers(part):
        try:
            batch = tokenizer.encode_chat([{"role": "user", "content": [part]}])
        except InvalidRequestError:
            return None
        return (batch["input_ids"] == marker_id).sum()

    return count_markers, processor


def count_by_formula(processor, width, height):
    if isinstance(processor, transformers.Gemma4ImageProcessor):
        resize = transformers.models.gemma4.image_processing_gemma4.get_aspect_ratio_preserving_size
        height, width = resize(height, width, 16, processor.max_soft_tokens * 9, 3)
        return height * width // 48**2
    try:
        return processor.get_number_of_image_patches(height, width, {}) // 4
    except ValueError:
        return None


@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_counts_equal_the_formulas_after_exif_rotation(tmp_path, name, settings):
    count_markers, processor = load_pair(tmp_path, name, settings)
    for size in generate_sizes(5000, 13000):
        assert count_markers(make_size_part(*size)) == count_by_formula(processor, *size), size
    for data in generate_files(500, 1500):
        size = load_image(Image.open(io.BytesIO(data))).size
        assert count_markers({"type": "image", "image": data}) == count_by_formula(processor, *size)


@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_counts_equal_those_of_processed_pixels(tmp_path, name, settings):
    count_markers, processor = load_pair(tmp_path, name, settings)
    for data in generate_files(20, 200):
        output = processor(load_image(Image.open(io.BytesIO(data))), return_tensors="pt")
        expected = (
            output["image_grid_thw"].prod() // 4
            if "image_grid_thw" in output
            else output["num_soft_tokens_per_image"][0]
        )
        assert count_markers({"type": "image", "image": data}) == expected


@pytest.mark.parametrize(("edge", "tile"), TILES)
def test_tile_counts_equal_those_of_idefics3(tmp_path, edge, tile):
    settings = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": tile}}
    count_markers, processor = load_pair(tmp_path, "Idefics3ImageProcessor", settings)
    for width, height in generate_sizes(5000, 13000):
        tile_count = processor.get_number_of_image_patches(height, width, {})[0]
        assert count_markers(make_size_part(width, height)) == max(tile_count, 1), (width, height)


def test_tile_counts_follow_the_second_resize(tmp_path):
    """`get_number_of_image_patches` is wrong if the edge is not a multiple of the tile."""
    settings = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 36}}
    count_markers, processor = load_pair(tmp_path, "Idefics3ImageProcessor", settings)
    for data in generate_files(500, 200):
        output = processor(load_image(Image.open(io.BytesIO(data))), return_tensors="pt")
        assert count_markers({"type": "image", "image": data}) == output["pixel_values"].shape[1]


# `transformers` decodes a data URL with torchvision unless torchcodec is installed.
@pytest.mark.filterwarnings("ignore:The image decoding and encoding capabilities of TorchVision")
def test_ids_equal_those_of_smolvlm_processor():
    tokenizer = Tokenizer.load(SMOLVLM, device="cpu")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    for data in generate_files(12, 1000):
        for image in (Image.open(io.BytesIO(data)), to_data_url(data)):
            parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]
            messages = [{"role": "user", "content": parts}]
            actual = tokenizer.encode_chat(messages)["input_ids"].tolist()
            assert actual == list(
                processor.apply_chat_template(messages, **options)["input_ids"][0]
            )
