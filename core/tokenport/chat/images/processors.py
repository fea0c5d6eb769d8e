"""The families of image processors, with the defaults and the arithmetic of `transformers`.

Each function returns the text that replaces a marker, and the repeat count of each marker in it.
"""

from bisect import bisect_right
from math import ceil, floor, sqrt
from typing import Any

from tokenport.errors import InvalidRequestError
from tokenport.loading.config_files import Config


def _expand_qwen(config: Config, width: int, height: int) -> tuple[str, int]:
    if max(width, height) / min(width, height) > 200:
        raise InvalidRequestError(f"{width} x {height} is over the model's aspect ratio of 200")
    size = config.get("size") or {}  # Its edges are areas.
    min_pixels = config.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    max_pixels = config.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    unit = config.get("patch_size", 14) * config.get("merge_size", 2)
    if (count := round(width / unit) * round(height / unit)) * unit**2 > max_pixels:
        scale = sqrt(width * height / max_pixels)
        count = max(1, floor(width / scale / unit)) * max(1, floor(height / scale / unit))
    elif count * unit**2 < min_pixels:
        scale = sqrt(min_pixels / (width * height))
        count = ceil(width * scale / unit) * ceil(height * scale / unit)
    return "<|image_pad|>", count


def _expand_gemma4(config: Config, width: int, height: int) -> tuple[str, int]:
    unit = config.get("patch_size", 16) * config.get("pooling_kernel_size", 3)
    scale = sqrt((limit := config.get("max_soft_tokens", 280)) * unit**2 / (width * height))
    count = floor(scale * width / unit) * floor(scale * height / unit)
    return "<|image><|image|><image|>", count or min(max(width // height, height // width), limit)


def _expand_idefics3(config: Config, width: int, height: int) -> tuple[str, int]:
    def scale_sides(edge: int) -> tuple[int, int]:
        ratio = width / height
        return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)

    edge, tile = config["size"]["longest_edge"], config["max_image_size"]["longest_edge"]
    width, height = (min(max(1, side + side % 2), edge) for side in scale_sides(edge))
    column_count, row_count = (ceil(side / tile) for side in scale_sides(ceil(edge / tile) * tile))
    text, separator = "", "<fake_token_around_image>"
    if config.get("do_image_splitting", True) and row_count * column_count > 1:
        for row in range(1, row_count + 1):
            for column in range(1, column_count + 1):
                text += f"{separator}<row_{row}_col_{column}><image>"
            text += "\n" if row < row_count else "\n\n"
    return f"{text}{separator}<global-img><image>{separator}", config.get("image_seq_len", 169)


def _expand_glm5(config: Config, width: int, height: int) -> tuple[str, int]:
    def count_tokens(new_height: int) -> int:
        return ceil(max(1, width * new_height // height) / unit) * ceil(new_height / unit)

    unit: int = config.get("patch_size", 14) * config.get("merge_size", 2)
    if (count := count_tokens(height)) < (min_count := config.get("min_image_tokens", 16)):
        scale = sqrt(min_count * unit**2 / (width * height))
        count = ceil(width * scale / unit) * ceil(height * scale / unit)
    if count > (limit := config.get("max_image_tokens", 8000)):
        count = count_tokens(bisect_right(range(1, height + 1), limit, key=count_tokens))
    return "<|image|>", count or 1


# By class: the marker, the tokens that a chat template writes around it, and the function.
PROCESSORS = {
    "Qwen2VL": ("<|image_pad|>", ("<|vision_start|>", "<|vision_end|>"), _expand_qwen),
    "Gemma4": ("<|image|>", ("", ""), _expand_gemma4),
    **dict.fromkeys(("Idefics3", "SmolVLM"), ("<image>", ("", ""), _expand_idefics3)),
    "Glm5Next": ("<|image|>", ("<|begin_of_image|>", "<|end_of_image|>"), _expand_glm5),
}


def find_processor(config: Config) -> tuple[Any, ...]:
    """Returns the entry of `PROCESSORS`, or an empty tuple if `config` is not supported."""
    name = str(config.get("image_processor_type")).partition("ImageProcessor")[0]
    is_supported = config.get("do_resize", True) and config.get("patch_expand_factor", 1) == 1
    return PROCESSORS.get(name, ()) if is_supported else ()
