"""Image files, and directories of models that take images."""

import base64
import io
import json
import shutil
from pathlib import Path

import tokenizers
from PIL import Image

from tests.support.chat_models import get_data_file

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_CONFIG = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "patch_size": 16,
    "size": {"shortest_edge": 1024, "longest_edge": 16777216},
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' %}MARKER"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt and opens %}<|im_start|>assistant\n{% endif %}"
)


def create_image_file(width, height, file_format="PNG", mode="RGB", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.new(mode, (width, height)).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def to_data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def make_url_part(data):
    url = data if isinstance(data, str) else to_data_url(data)
    return {"type": "image_url", "image_url": {"url": url}}


def make_size_part(width, height):
    return {"type": "image", "width": width, "height": height}


def create_small_model(directory, image_config=QWEN_CONFIG, marker="<|image_pad|>"):
    """Has a token for each byte. With `QWEN_CONFIG`, an image has one for each 32 x 32 pixels.

    The marker is an added token that is not special, as GLM's is.
    """
    directory = Path(directory)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>", "<|image>", "<image|>"])
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>"])
    tokenizer.add_tokens([tokenizers.AddedToken(marker, normalized=False)])
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, bos)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", marker))
    (directory / "preprocessor_config.json").write_text(json.dumps(image_config))
    return directory


def create_recorded_model(name, parent):
    """Returns the directory with which vLLM's responses in the test data were recorded."""
    source = get_data_file(f"vision/{name}/vllm-replies.jsonl").parent
    (directory := Path(parent) / name).mkdir()
    for file in source.iterdir():
        (directory / file.name).symlink_to(file.resolve())
    if not (source / "tokenizer.json").exists():
        shutil.copyfile(
            get_data_file(f"tokenizers/{name}/tokenizer.json"), directory / "tokenizer.json"
        )
    return directory
