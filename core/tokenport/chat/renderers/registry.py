"""Selects a model's renderer. The first built-in one that matches is used."""

from collections.abc import Mapping

from tokenport.chat.renderers.base import Renderer
from tokenport.chat.renderers.deepseek import DeepSeekV4Renderer, DeepSeekV32Renderer
from tokenport.chat.renderers.harmony import HarmonyRenderer
from tokenport.chat.renderers.jinja import JinjaRenderer
from tokenport.chat.renderers.kimi import KimiRenderer
from tokenport.chat.renderers.mistral import MistralRenderer
from tokenport.loading.model import Model

BUILTIN_RENDERERS = (MistralRenderer, HarmonyRenderer, DeepSeekV32Renderer, DeepSeekV4Renderer)

# Prefixes of the architectures and model types that vLLM renders by code that is not ported.
_UNSUPPORTED = (
    *("Alpamayo2Super", "DeepseekV41", "Ergo", "HYV4VL", "Inkling", "KimiK3", "MoonshotKimia"),
    *("Qwen4MoeForConditionalGeneration", "deepseek_v41", "kimi_k3", "shieldgemma2", "siglip"),
)


def create_builtin_renderer(model: Model, jinja: JinjaRenderer) -> Renderer | None:
    return next((cls(model, jinja) for cls in BUILTIN_RENDERERS if cls.matches(model)), None)


def create_jinja_renderer(model: Model, sources: Mapping[str, str], option: str) -> JinjaRenderer:
    renderer_class = KimiRenderer if KimiRenderer.matches(model) else JinjaRenderer
    return renderer_class(sources, model.info.special_tokens, option)


def find_unsupported_vllm_model(model: Model) -> str | None:
    names = (*model.info.architectures, model.info.model_type or "")
    return next((name for name in names if name.startswith(_UNSUPPORTED)), None)
