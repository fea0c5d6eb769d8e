"""Replaces markers by their images' tokens, and lays the result out in rows that split no image."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokenport.chat.parsing import ImagePart
from tokenport.engines.call import Call
from tokenport.errors import InvalidRequestError
from tokenport.kernels import rows
from tokenport.kernels.buffers import Tokens
from tokenport.results import Batch
from tokenport.runtime.supervision import reserve_memory

Range = tuple[int, int]  # The start and the stop of some tokens.
_RANGE_BYTES = 200


class ImagePrompt(NamedTuple):
    text: Any  # A `Prompt` of another type, whose k-th marker stands for the k-th of `images`.
    images: list[ImagePart]
    allows_extra_markers: bool

    def expand_markers(self, tokens: Tokens) -> Tokens:
        """An image's tokens get the offsets and the word id of its marker."""
        if not (lengths := [len(image.ids) for image in self.images]):
            return tokens
        reserve_memory((32 if len(tokens.spans) else 16) * (len(tokens.ids) + sum(lengths)))
        positions = np.flatnonzero(tokens.ids == self.images[0].marker_id)
        positions = positions[: len(lengths)] if self.allows_extra_markers else positions
        if len(positions) != len(lengths):
            reason = f"the prompt has {len(positions)} image markers for {len(lengths)} images"
            raise InvalidRequestError(reason, "messages")
        counts = np.ones(len(tokens.ids), np.int64)
        counts[positions] = lengths
        ids = np.repeat(tokens.ids, counts)
        for image, stop in zip(self.images, counts.cumsum()[positions], strict=True):
            ids[stop - len(image.ids) : stop] = image.ids
        if not len(tokens.spans):
            return tokens._replace(ids=ids)
        spans = np.repeat(tokens.spans.reshape(-1, 2), counts, axis=0).ravel()
        return Tokens(ids, spans, np.repeat(tokens.word_ids, counts))


def plan_rows(call: Call, tokens: Tokens, starts: Any, prompts: list[Any]) -> Iterator[Any]:
    """Yields the ranges of each prompt's rows, and those of its images."""
    for prompt, ids in zip(prompts, np.split(tokens.ids, starts[1:-1]), strict=True):
        ranges, images = [], prompt.images if isinstance(prompt, ImagePrompt) else []
        positions = np.flatnonzero(ids == (images[0].marker_id if images else -1))
        for image in images:
            markers = np.flatnonzero(image.ids == image.marker_id)
            start, positions = int(positions[:1].sum() - markers[0]), positions[len(markers) :]
            if not np.array_equal(ids[start : start + len(image.ids)], image.ids):
                reason = "its tokens are not in required_prefix_token_ids"
                raise InvalidRequestError(reason, image.field)
            ranges.append((start, start + len(image.ids)))
        yield _divide_tokens(call.resolved.layout, len(ids), ranges), ranges


def _divide_tokens(layout: rows.RowLayout, length: int, images: list[Range]) -> list[Range]:
    """Returns the range of each row of a prompt; none if an image is longer than a window."""

    def mirror_ranges(ranges: list[Range]) -> list[Range]:
        return [(length - b, length - a) for a, b in ranges] if layout.truncates_left else ranges

    def find_boundaries(position: int) -> Range:  # Those of the image that `position` would split.
        index = bisect_left(images, (position,)) - 1
        return images[index] if index >= 0 and images[index][1] > position else (position, position)

    if layout.strategy in (rows.NO_TRUNCATION, rows.ONLY_SECOND):
        return [(0, length)]
    images, capacity = sorted(mirror_ranges(images)), layout.max_text_tokens
    ranges = [(0, find_boundaries(min(capacity, length))[0])]
    while layout.has_windows and (stop := ranges[-1][1]) < length:
        reserve_memory(_RANGE_BYTES)
        # The overlap shrinks if it would split an image, or leave no capacity for the next one.
        if (min_start := find_boundaries(stop + 1)[1] - capacity) > stop:
            return []
        start = find_boundaries(max(stop - layout.stride, min_start))[1]
        ranges.append((start, find_boundaries(min(start + capacity, length))[0]))
    return mirror_ranges(ranges)


def build_image_batch(call: Call, tokens: Tokens, starts: Any, prompts: list[Any]) -> Batch:
    """As `call.build_batch`, with `image_spans`."""
    layout, planned, spans = call.resolved.layout, list[Any](), list[Any]()
    for sample, (ranges, images) in enumerate(plan_rows(call, tokens, starts, prompts)):
        if not ranges:
            reason = f"an image has {max(b - a for a, b in images)} tokens, and a window holds"
            raise InvalidRequestError(f"{reason} {layout.max_text_tokens}", f"texts[{sample}]")
        for start, stop in ranges:
            retained = images[bisect_left(images, (start,)) : bisect_left(images, (stop,))]
            reserve_memory(_RANGE_BYTES * len(retained))
            spans += [(len(planned), a - start, b - a) for a, b in retained]
            planned.append((sample, starts[sample] + start, starts[sample] + stop))
    # Each row becomes a sample, which needs no further truncation. Rows may share tokens.
    call.inputs = call.inputs._replace(samples=rows.Samples(len(planned), 2, 0, 0))
    samples, bounds = np.array([row[0] for row in planned]), np.array([row[1:] for row in planned])
    batch, lengths = call.build_batch(tokens, bounds.ravel()), np.diff(bounds).ravel()
    if layout.has_windows:
        batch["overflow_to_sample_mapping"] = samples
    elif "truncated" in batch:
        batch["truncated"] = lengths < np.diff(starts)
    padding = (np.diff(batch.get_row_offsets()) - lengths - layout.special_count) * layout.pads_left
    batch["image_spans"] = array = np.array(spans, np.int64).reshape(-1, 3)
    array[:, 1] += padding[array[:, 0]] + layout.template[::2].tolist().index(rows.FIRST_TEXT)
    return batch
