"""The interface of a renderer. `normalize` and `render` run inside a `RenderLimiter`."""

from abc import ABC, abstractmethod

from tokenport.chat.conversation import Conversation
from tokenport.chat.normalization import check_roles, normalize_conversation
from tokenport.chat.prompts import Prompt
from tokenport.engines.encoder import Encoder
from tokenport.errors import InvalidRequestError
from tokenport.loading.model import Model

ANY_ARGUMENTS = ("string_arguments", "object_arguments", "unparsed_arguments")
PROBE_SECONDS, PROBE_CALL_ID = 0.5, "abc123xyz"  # For renders that detect a format's behaviour.


class Renderer(ABC):
    model_names: tuple[str, ...] = ()  # The model types and architectures that have this format.
    roles: tuple[str, ...] = ("system", "developer", "user", "assistant", "tool")
    features: tuple[str, ...] = ()  # What it supports natively: see `normalization.Supports`.
    vllm_features: tuple[str, ...] | None = None  # What vLLM passes it. None: raw messages.
    returns_segments = False  # If true, text is separate from special tokens and is not escaped.
    is_interruptible = True  # Whether a render can be stopped within about a millisecond.
    is_selected_by_vllm = True  # If false, vLLM uses the model's template.
    is_harmony = False  # Whether vLLM converts a Responses request by harmony's rules.

    def __init__(self, model: Model, template_renderer: "Renderer") -> None:  # noqa: B027
        """A subclass reads here what it needs of `model`."""

    @classmethod
    def matches(cls, model: Model) -> bool:
        return not {model.info.model_type, *model.info.architectures}.isdisjoint(cls.model_names)

    @abstractmethod
    def render(self, conversation: Conversation) -> Prompt:
        """Takes the result of `normalize`."""

    def normalize(self, conversation: Conversation) -> Conversation:
        features = self.features if conversation.is_native else self.vllm_features

        def supports(role: str, feature: str) -> bool:
            return role in self.roles if feature.endswith("role") else feature in (features or ())

        if features is None:
            check_roles(conversation, supports)
            return conversation
        return normalize_conversation(conversation, supports)

    def load_encoder(self, encoder: Encoder) -> Encoder:
        """Returns the encoder for the texts in this renderer's segments."""
        return encoder

    def accepts_later_system_messages(self) -> bool:
        """Whether vLLM leaves the later system messages of an Anthropic request unmerged."""
        return False


def check_continuation(conversation: Conversation) -> None:
    if conversation.continue_final_message and conversation.messages[-1]["role"] != "assistant":
        raise InvalidRequestError("needs the assistant's message last", "continue_final_message")


def is_bare_vocabulary(model: Model) -> bool:
    return not (model.info.model_type or model.info.architectures or model.info.chat_templates)


def get_added_ids(model: Model) -> dict[str, int]:
    return {token.content: token.id for token in model.reference.added_tokens}
