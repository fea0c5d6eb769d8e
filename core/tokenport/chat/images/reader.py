"""Reads the image parts of a conversation, in the form of any API."""

from itertools import repeat
from typing import Any

import numpy as np

from tokenport.chat.conversation import Conversation
from tokenport.chat.images.processors import find_processor
from tokenport.chat.parsing import ImagePart, get_images, wrap_images
from tokenport.chat.prompts import PromptEncoder
from tokenport.errors import InvalidRequestError, LimitError
from tokenport.runtime.supervision import MemoryScope, reserve_memory

MAX_IMAGES, MAX_PIXELS = 1024, 178_956_970  # For a conversation; for an image, as in vLLM.
_SOURCE_KEYS = ("image_url", "source", "image", "url", "data", "bytes", "base64", "path", "file_id")
_UNSUPPORTED_FIELDS = ("mm_processor_kwargs", "media_io_kwargs")  # They change counts or hashes.


def read_images(conversation: Conversation, encoder: PromptEncoder, hash_name: str) -> Conversation:
    """Returns a copy with a complete `ImagePart` for each image. `hash_name` goes into hashes."""
    if list not in map(type, map(dict.get, conversation.messages, repeat("content"))):
        return conversation
    messages = list(conversation.messages)
    for index, message in enumerate(messages):
        if type(content := message.get("content")) is list:
            content = wrap_images(content, f"messages[{index}].content")
            messages[index] = message | {"content": content}
    if len(images := get_images(messages)) > MAX_IMAGES:
        reason = f"the conversation has {len(images)} images, over the limit of {MAX_IMAGES}"
        raise LimitError(reason, images[MAX_IMAGES].field)
    if images and (field := next(filter(conversation.request.get, _UNSUPPORTED_FIELDS), None)):
        raise InvalidRequestError("is not supported; the model's own settings apply", field)
    for image in images:
        try:
            _read_image(image, encoder, None if conversation.is_native else hash_name)
        except (InvalidRequestError, LimitError) as error:
            raise type(error)(error.reason, image.field) from None
    return conversation._replace(messages=messages, image_count=len(images))


def _read_image(image: ImagePart, encoder: PromptEncoder, hash_name: str | None) -> None:
    """Without a `hash_name`, nothing is hashed, and a size may replace the data."""
    processor = find_processor(config := encoder.model.info.image_config)
    if not processor or len(marker_ids := encoder.find_ids(processor[0])) != 1:
        name = f"{config.get('image_processor_type', 'none')!s:.80}"
        raise InvalidRequestError(f"images are not supported with this model's processor: {name}")
    marker, delimiters, expand_marker = processor
    source: Any = image.raw
    while isinstance(source, dict):
        source = next(filter(None, map(source.get, _SOURCE_KEYS)), None)
    width, height, uuid = map(image.raw.get, ("width", "height", "uuid"))
    if source or hash_name:
        from tokenport.chat.images import files  # It needs the `chat` extra.

        with MemoryScope():
            source = files.decode_base64(source) if isinstance(source, str) else source
            width, height, is_rgb = files.read_header(source)
            if hash_name and isinstance(uuid, str):
                image.hash = f"uuid:{uuid}"
            elif hash_name:
                image.hash = files.compute_hash(source, is_rgb, hash_name)
    if not (type(width) is int and type(height) is int and 0 < width < 2**32 > height > 0):
        raise InvalidRequestError("needs image data, or a width and height from 1 to 2**32 - 1")
    if width * height > MAX_PIXELS:
        raise LimitError(f"{width} x {height} pixels are over the limit of {MAX_PIXELS}")
    try:
        text, repeat_count = expand_marker(config, width, height)
        if type(repeat_count) is not int or repeat_count < 1:
            raise TypeError("the token count is not a positive integer")
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise InvalidRequestError(f"this model's image settings are invalid: {error!r}") from None
    ids, image.marker_id = encoder.tokenize(text, None).ids, marker_ids[0]
    reserve_memory(4 * len(ids) * repeat_count)
    image.ids = np.repeat(ids, np.where(ids == image.marker_id, repeat_count, 1))
    image.placeholder = marker.join(delimiters)
