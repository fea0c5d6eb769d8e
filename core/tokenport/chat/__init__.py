"""Converts conversations to the text and the ids that a chat model reads. Start at `chat.py`."""

from tokenport.chat.chat import Chat, ChatApi, ChatTemplate
from tokenport.chat.parsing import read_variables
from tokenport.chat.prompts import ChatCall, ChatCounts

__all__ = ["Chat", "ChatApi", "ChatCall", "ChatCounts", "ChatTemplate", "read_variables"]
