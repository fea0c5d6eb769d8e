"""Exact, fast tokenization for any model's tokenizer, on the CPU and on NVIDIA GPUs."""

import sysconfig

# Kernels rely on the GIL, and on the object layout of the builds that have one.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise ImportError("Tokenport requires a Python with the GIL; this build is free-threaded")

from tokenport.batch.texts import Texts
from tokenport.chat import ChatCounts
from tokenport.decoding.streams import DecodeStream, StreamStep
from tokenport.engines.call import Call
from tokenport.errors import (
    DeviceError,
    InvalidRequestError,
    InvalidTextError,
    LimitError,
    LoadError,
    MissingExtraError,
    TokenportError,
)
from tokenport.integrations.files import FileOptions, Totals, encode_files
from tokenport.integrations.transformers import accelerate, patch_transformers
from tokenport.loading.model_info import ModelInfo
from tokenport.options import ChunkOptions, EncodeOptions, Resources
from tokenport.results import Batch, Chunk, ChunkTable, Counts, Usage
from tokenport.runtime.cgroups import available_cores
from tokenport.runtime.supervision import supervisor
from tokenport.runtime.threads import thread_limit
from tokenport.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Call",
    "ChatCounts",
    "Chunk",
    "ChunkOptions",
    "ChunkTable",
    "Counts",
    "DecodeStream",
    "DeviceError",
    "EncodeOptions",
    "FileOptions",
    "InvalidRequestError",
    "InvalidTextError",
    "LimitError",
    "LoadError",
    "MissingExtraError",
    "ModelInfo",
    "Resources",
    "StreamStep",
    "Texts",
    "Tokenizer",
    "TokenportError",
    "Totals",
    "Usage",
    "accelerate",
    "available_cores",
    "encode_files",
    "patch_transformers",
    "supervisor",
    "thread_limit",
]
