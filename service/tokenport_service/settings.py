"""Every flag of `tokenport serve`. The command line and its help are derived from this class."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

MIB = 1 << 20


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    model: tuple[str, ...] = ("google-bert/bert-base-uncased",)
    """[NAME=]SOURCE: a Hugging Face name (optionally @revision), a model directory, a tokenizer
    file in a supported format, or tiktoken:NAME."""
    alias: tuple[str, ...] = ()
    """NAME=MODEL: another name for a served model."""
    fallback_model: str = ""
    """The served model for requests with an unknown model name, such as an adapter's, or none."""
    engine_model_name: tuple[str, ...] = ()
    """[MODEL=]NAME: the model argument that the inference engine was started with, which is part
    of image hashes. Default: the model's SOURCE."""
    chat_template: tuple[str, ...] = ()
    """[MODEL=]FILE: a Jinja chat template that overrides that of one model, or of all."""
    default_chat_template_kwargs: tuple[str, ...] = ()
    """[MODEL=]JSON: default variables for the chat template of one model, or of all."""
    max_length: tuple[Annotated[str, Field(pattern=r"^(.+=)?[1-9][0-9]{0,8}$")], ...] = ()
    """[MODEL=]N: overrides the maximum row length of one model, or of all."""
    as_transformers: tuple[str, ...] = ()
    """[MODEL]: serve the pipeline that the installed `transformers` builds; alone, for all."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on; * for all, in IPv4 and IPv6."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
    uds: str = ""
    """Listen on this Unix socket instead."""
    root_path: Annotated[str, Field(pattern=r"^(/[^/]+)*$")] = ""
    """The path that a proxy serves this server under, such as /tokenizer."""
    cors_origin: tuple[str, ...] = ()
    """Let pages from this origin call the server; * for any."""
    api_key: tuple[Annotated[str, Field(pattern=r"^\S+$")], ...] = ()
    """Require `Authorization: Bearer KEY`, or `X-Api-Key`, on routes that take text or ids."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where batches run. `auto` uses a GPU, if there is one, when it is faster."""
    workers: PositiveInt | None = None
    """Server processes. Default: one for each allowed core, as --max-memory permits."""
    threads: PositiveInt | None = None
    """The maximum cores for one large batch. Default: all that the CPU quota allows."""
    max_memory: PositiveInt | None = None
    """Bytes for the whole server. Default: the container's limit, else half of the machine. The
    defaults of the other sizes shrink to fit."""
    gpu_memory: PositiveInt = 1024 * MIB
    """Bytes of device memory for batches, shared by all workers and models."""
    memo_bytes: NonNegativeInt = 32 * MIB
    """Size of each model's memo of tokenized words, in each worker; 0 disables it."""
    max_body_bytes: PositiveInt = 64 * MIB
    """The largest request body, before and after decompression."""
    max_texts: PositiveInt = 1 << 20
    """The maximum number of texts, or lists of ids, in one request."""
    max_reply_bytes: PositiveInt = 1024 * MIB
    """The largest response body."""
    max_reference_bytes: PositiveInt = 8 * MIB
    """The maximum text in one request to a model that the reference library serves."""
    max_queue_bytes: PositiveInt = 256 * MIB
    """Bytes of request bodies that a worker holds before it answers 429."""
    max_cpu_seconds: PositiveFloat = 30
    """The maximum processor time for one request."""
    max_connections: PositiveInt | None = None
    """Open connections in each worker. Default: one for each 256 KiB of its share of memory."""
    stall_seconds: PositiveFloat = 30
    """How long a client may stall while it sends a request or reads a response."""
    keep_alive_seconds: PositiveInt = 120
    """How long an idle connection stays open. Keep it above your proxy's own limit."""
    drain_seconds: NonNegativeInt = 3
    """After SIGTERM, how long to keep serving with /ready failing."""
    shutdown_seconds: PositiveInt = 25
    """After that, how long to wait for requests in progress."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON lines elsewhere."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum severity of logged messages."""
    access_log: bool = False
    """Log each POST: id, route, status, error, sizes and time, never its text."""
