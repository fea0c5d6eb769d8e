"""Drops a conversation's oldest turns until it fits a token limit.

One render with a mark at the start of each turn's text gives every turn's token count. A second
verifies the choice. A third corrects it, where a template writes a turn differently once it is the
first. More renders follow only if the prompt is still too long.
"""

import re
from bisect import bisect_left
from typing import Any

import numpy as np

from tokenport.chat.conversation import Conversation
from tokenport.chat.escaping import create_mark
from tokenport.chat.images.layout import ImagePrompt
from tokenport.chat.parsing import SYSTEM_ROLES, TOOL_ROLES, ImagePart, Message
from tokenport.chat.prompts import STANDALONE, Prompt, PromptEncoder, unwrap_prompt
from tokenport.chat.turns import RenderFunction
from tokenport.errors import InvalidRequestError
from tokenport.runtime.supervision import reserve_memory

_TARGET_RENDER_COUNT = 3
_MAX_ESTIMATE_ERROR = 8  # In tokens, which can merge across the start of a turn's text.
_INDEX_DIGITS = 5


def truncate_conversation(
    conversation: Conversation,
    limit: int,
    render: RenderFunction,
    encoder: PromptEncoder,
    drops_calls: bool,
) -> tuple[Prompt, list[int]]:
    """Returns a prompt of at most `limit` tokens, and the indexes of the dropped messages.

    System and developer messages are never dropped. Of the last turn, only tool calls and their
    results are, with `drops_calls`.
    """

    def render_without(dropped: list[int]) -> tuple[Prompt, int]:
        prompt = render(remove_messages(conversation, dropped))
        return prompt, len(encoder.tokenize(prompt, None).ids)

    messages, lengths = conversation.messages, np.zeros(1)
    if len(starts := find_turn_starts(messages)) > 1:
        lengths = _estimate_lengths(conversation, starts, render, encoder)
    turn, render_count = _find_first_fit(lengths, limit), 1
    best: tuple[Prompt, list[int]] | None = None
    while True:
        dropped = [i for i in range(starts[turn]) if messages[i]["role"] not in SYSTEM_ROLES]
        (prompt, length), render_count = render_without(dropped), render_count + 1
        lengths += length - lengths[turn]
        if length <= limit:
            best = prompt, dropped
            is_final = render_count >= _TARGET_RENDER_COUNT or turn == 0
            if is_final or lengths[turn - 1] > limit + _MAX_ESTIMATE_ERROR:
                return best
            turn = min(turn - 1, _find_first_fit(lengths, limit))
        elif best:
            return best
        elif turn == len(starts) - 1:
            break
        else:
            turn = max(turn + 1, _find_first_fit(lengths, limit))

    if drops_calls:
        last_turn = range(starts[-1], len(messages))
        calls = {i for i in last_turn if messages[i].get("tool_calls")}
        dropped += [i for i in last_turn if i in calls or messages[i]["role"] in TOOL_ROLES]
        stops = [i for i in find_turn_starts(messages, True) if i in calls] or starts[-1:]

        def is_within_limit(stop: int) -> bool:
            return render_without([i for i in dropped if i < stop])[1] <= limit

        stop = stops[bisect_left(stops, True, hi=len(stops) - 1, key=is_within_limit)]
        prompt, length = render_without(dropped := [i for i in dropped if i < stop])
    if length > limit:
        subject = "the last turn with its newest call" if drops_calls else "the last turn"
        reason = f"the system messages, the tools and {subject} alone have {length} tokens"
        raise InvalidRequestError(f"{reason}, and max_length allows {limit}", "messages")
    return prompt, dropped


def remove_messages(conversation: Conversation, indexes: list[int]) -> Conversation:
    messages, removed = enumerate(conversation.messages), set(indexes)
    return conversation._replace(messages=[m for index, m in messages if index not in removed])


def find_turn_starts(messages: list[Message], includes_calls: bool = False) -> list[int]:
    """Returns the index of the first message after the system prompt, and of each later user
    message (with `includes_calls`, or tool call) that does not separate a call from its result."""
    roles = [message["role"] for message in messages]
    starts = [next((i for i, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))]
    call_indexes: dict[str, int] = {}
    last_call_index = len(roles)
    for index in range(starts[0], len(roles)):
        if roles[index] == "user" and index > starts[0]:
            starts.append(index)
        elif isinstance(calls := messages[index].get("tool_calls"), list) and calls:
            call_indexes |= {_get_id(call, "id"): index for call in calls}
            last_call_index = index
            starts += [index] if includes_calls else []
        elif roles[index] in TOOL_ROLES:
            call_index = call_indexes.get(_get_id(messages[index], "tool_call_id"), last_call_index)
            while starts[-1] > call_index:
                starts.pop()
    return starts


def _get_id(entry: Any, key: str) -> str:
    return value if isinstance(entry, dict) and isinstance(value := entry.get(key), str) else ""


def _find_first_fit(lengths: Any, limit: int) -> int:
    """Returns the first index whose length is at most `limit`, or else the last index."""
    return int(np.argmax(np.append(lengths[:-1] <= limit, True)))


def _estimate_lengths(
    conversation: Conversation, starts: list[int], render: RenderFunction, encoder: PromptEncoder
) -> Any:
    """Returns, for each turn, the token count of the prompt that begins with it."""
    mark, messages = create_mark(), list(conversation.messages)
    for turn, index in enumerate(starts):
        content = _insert_mark(messages[index].get("content"), f"{mark}{turn:0{_INDEX_DIGITS}d}")
        messages[index] = messages[index] | {"content": content}
    try:  # System messages at the front count towards every turn's length.
        reordered = sorted(messages, key=lambda message: message["role"] not in SYSTEM_ROLES)
        marked = render(conversation._replace(messages=reordered))
    except InvalidRequestError:  # The template rejects that order, or an index would be wrong.
        marked = render(conversation._replace(messages=messages))

    pattern = re.compile(rf"{mark}(\d{{{_INDEX_DIGITS}}})")
    segments, position, positions = [], 0, np.full(len(starts), np.iinfo(np.int32).max)
    prompt: Any = unwrap_prompt(marked)
    for text, tag in [(prompt, STANDALONE)] if isinstance(prompt, str) else prompt:
        reserve_memory(8 * len(text))
        pieces = pattern.split(text)
        for piece, digits in zip(pieces[::2], pieces[1::2], strict=False):
            positions[int(digits)] = position = position + len(piece)
        position += len(pieces[-1])
        segments.append(("".join(pieces[::2]), tag))
    prompt = segments[0][0] if isinstance(prompt, str) else segments
    prompt = marked._replace(text=prompt) if isinstance(marked, ImagePrompt) else prompt
    tokens = encoder.tokenize(prompt, "char")
    # A turn whose mark the template dropped gets a length of zero.
    positions = np.minimum.accumulate(positions[::-1])[::-1]
    first_tokens = np.searchsorted(tokens.spans[1::2], positions, "right")
    return len(tokens.ids) - (first_tokens - first_tokens[0])


def _insert_mark(content: Any, mark: str) -> Any:
    """Inserts `mark` after the leading whitespace of `content`, which a template may trim."""
    match content:
        case str():
            reserve_memory(8 * len(content))
            rest = content.lstrip()
            return content[: len(content) - len(rest)] + mark + rest
        case [{"text": str(text)} as part, *others]:
            return [{**part, "text": _insert_mark(text, mark)}, *others]
        case [str(text), *others]:
            return [_insert_mark(text, mark), *others]
        case [ImagePart(), *_]:
            return [mark, *content]
    return content
