"""Derives the settings that were not provided from the machine's cores and memory."""

import psutil

from tokenport import available_cores
from tokenport.runtime.cgroups import get_cgroup_memory_limit
from tokenport_service.settings import MIB, Settings

_WORKER_BYTES = 96 * MIB  # An extra worker's private memory and margin, without its memos.
_MAX_MEMO_BYTES = 256 * MIB


def resolve_settings(settings: Settings, loaded_bytes: int = 0) -> Settings:
    """Workers share `max_memory`, so the limits on one request do not depend on their number."""
    memory = settings.max_memory or get_cgroup_memory_limit() or psutil.virtual_memory().total // 2
    model_count = len(settings.model)
    memo_limit = min(memory // 8 // (settings.workers or 1), _MAX_MEMO_BYTES) // model_count
    settings = _lower_defaults(settings, memo_bytes=memo_limit)
    # By default, extra workers take at most a quarter of the memory, and half of what is free.
    available_bytes = min(memory // 4, max(memory - loaded_bytes, 0) // 2)
    extra_count = available_bytes // (_WORKER_BYTES + model_count * settings.memo_bytes)
    worker_count = settings.workers or min(available_cores(), 1 + extra_count)
    settings = settings.model_copy(update={"workers": worker_count, "max_memory": memory})
    settings = _lower_defaults(settings, max_queue_bytes=memory // 4 // worker_count)
    return _lower_defaults(settings, max_body_bytes=memory // 8, max_reply_bytes=memory // 2)


def _lower_defaults(settings: Settings, **limits: int) -> Settings:
    names = limits.keys() - settings.model_fields_set
    lowered = {name: max(min(getattr(settings, name), limits[name]), 1) for name in names}
    return settings.model_copy(update=lowered)
