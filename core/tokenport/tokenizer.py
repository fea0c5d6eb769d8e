"""The library's entry point."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from tokenport.batch.columns import Column
from tokenport.batch.inputs import gather_inputs
from tokenport.batch.texts import Texts
from tokenport.chat import Chat, ChatCounts
from tokenport.chunking.boundaries import load_grapheme_table
from tokenport.chunking.chunker import build_chunks, locate_chunks
from tokenport.decoding.decoder import Decoder
from tokenport.decoding.streams import DecodeStream, StreamStep, decode_step, step_streams
from tokenport.engines.call import Call
from tokenport.engines.encoder import MIN_GPU_BYTES, Encoder
from tokenport.engines.gpu.engine import encode_on_device, upload_texts
from tokenport.errors import DeviceError, InvalidRequestError
from tokenport.loading.model import Model, Source, load_model
from tokenport.options import Resources, parse_options
from tokenport.results import Batch, BatchOfOne, Chunk, ChunkTable, Counts, Usage
from tokenport.runtime.forks import lazy_property

TextsLike = str | Sequence[str] | Sequence[Sequence[str]] | Texts | Column
_FAST_PATH_TYPES = list, str, Texts


class Tokenizer:
    """A model's tokenizer. It is safe to share between threads, and pickles by content."""

    @classmethod
    def load(
        cls,
        source: Source,
        *,
        max_length: int | None = None,
        as_transformers: bool = False,
        **resources: Any,
    ) -> Self:
        """Reads a hub name, a model directory, a file, or a tokenizer in memory.

        `resources` are the fields of `Resources`.
        """
        limits = parse_options(Resources, resources)
        model = load_model(source, max_length=max_length, as_transformers=as_transformers)
        tokenizer = cls(model, limits)
        if limits.device == "gpu":
            tokenizer._open_gpu()
        return tokenizer

    def __init__(self, model: Model, resources: Resources, min_gpu_bytes: int = MIN_GPU_BYTES):
        """`device="auto"` keeps a call with less text than `min_gpu_bytes` on the CPU."""
        self.model, self.info, self.resources = model, model.info, resources
        self.special_token_ids = model.reference.special_token_ids.copy()
        self.encoder = Encoder(model, resources, min_gpu_bytes)
        self._engines = self.encoder.engines
        self._router, self.fallback_reason = self._engines.router, self._engines.fallback_reason
        self._decoder = Decoder(model, resources, self._engines.host.threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.resources)

    @property
    def reference(self) -> Any:
        """The `tokenizers.Tokenizer` for the same pipeline, built on first access."""
        return self.model.reference.tokenizer

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu",) if self._router.gpu is None else ("cpu", "gpu")

    @property
    def has_lost_gpu(self) -> bool:
        """Whether its GPU has failed in a way that requires a new process."""
        return self._router.gpu_lost

    def warm_up(self) -> None:
        """Compiles or loads the kernels and fills the memo, which first calls otherwise do."""
        self._engines.host.engine.warm_up()
        self.encode("Ready.", device="cpu")
        self.decode([])
        load_grapheme_table()
        self._open_gpu()
        self.model.reference.release_tokenizer()

    def _open_gpu(self) -> None:
        self._router.open_gpu()
        if self.resources.device == "gpu" and self._router.gpu is None:
            raise DeviceError(f"the GPU cannot be used, as {self._router.no_gpu_reason}")

    def encode(
        self, /, texts: TextsLike, text_pairs: TextsLike | None = None, **options: Any
    ) -> Batch:
        """NumPy arrays by name. `options` are the fields of `EncodeOptions`."""
        batch = self.encode_if_short(texts, text_pairs, options)
        if batch is None:
            batch = self.prepare(texts, text_pairs, options).encode()
        if isinstance(texts, str):
            batch.__class__ = BatchOfOne
        return batch

    def count(
        self, /, texts: TextsLike, text_pairs: TextsLike | None = None, **options: Any
    ) -> Counts:
        """Takes what `encode` does, and builds no rows."""
        return self.prepare(texts, text_pairs, options).count()

    def encode_chat(self, /, messages: Any, **options: Any) -> Batch:
        """A row for a conversation, or for each of a list of them, in the model's chat format.

        `messages` and `tools` may be columns. `options` are those of `encode`, with
        `truncation="messages"`, and `tools`, `chat_template_kwargs`, `add_generation_prompt`,
        `continue_final_message`, `return_assistant_tokens_mask`, `required_prefix_token_ids` and
        `drop_tool_calls`.
        """
        return self._chat.prepare(messages, options).encode()

    def count_chat(self, /, messages: Any, **options: Any) -> ChatCounts:
        """Takes what `encode_chat` does, and builds no rows."""
        return self._chat.prepare(messages, options).count()

    def render_chat(self, /, messages: Any, **options: Any) -> list[str]:
        """Takes what `encode_chat` does, and returns the texts that its offsets point into."""
        return self._chat.prepare(messages, options).texts

    @lazy_property
    def _chat(self) -> Chat:
        return Chat(self.encoder)

    def chunk(self, /, texts: TextsLike, **options: Any) -> list[list[Chunk]]:
        """Splits each text into chunks. `options` are the fields of `ChunkOptions`."""
        return build_chunks(self.encoder, texts, self._add_default_prompt(options))

    def locate_chunks(self, /, texts: TextsLike, **options: Any) -> ChunkTable:
        """As `chunk`, but as arrays."""
        return locate_chunks(self.encoder, texts, self._add_default_prompt(options))

    def encode_on_gpu(
        self, /, texts: TextsLike, text_pairs: TextsLike | None = None, **options: Any
    ) -> Batch:
        """As `encode`, but the arrays are CuPy's and stay on the GPU."""
        call = self.prepare(texts, text_pairs, options)
        return self._router.run_on_gpu(
            lambda gpu: encode_on_device(gpu, call.resolved, call.build_inputs())
        )

    def prepare(
        self, texts: TextsLike, text_pairs: TextsLike | None, options: dict[str, Any]
    ) -> Call:
        """Checks a call without running it, for a server that schedules its work by size."""
        return self.encoder.prepare(texts, text_pairs, self._add_default_prompt(options))

    def _add_default_prompt(self, options: dict[str, Any]) -> dict[str, Any]:
        if not (name := self.info.default_prompt_name) or options.get("is_split_into_words"):
            return options
        has_prompt = options.get("prompt") is not None or options.get("prompt_name") is not None
        return options if has_prompt else options | {"prompt_name": name}

    def encode_if_short(
        self, texts: TextsLike, text_pairs: TextsLike | None, options: dict[str, Any]
    ) -> Batch | None:
        """Encodes a small batch on the fast path. Returns None if the call needs `prepare`."""
        if text_pairs is not None or not isinstance(texts, _FAST_PATH_TYPES):
            return None
        options = self._add_default_prompt(options) if self.info.default_prompt_name else options
        return self._engines.fast_path.encode([texts] if isinstance(texts, str) else texts, options)

    def upload(self, texts: Sequence[str] | Texts) -> Texts:
        """Copies texts to the GPU ahead of the calls that encode them."""
        packed = gather_inputs(texts, None, as_words=False).texts.pack()
        return self._router.run_on_gpu(lambda gpu: upload_texts(gpu, packed))

    def decode(self, ids: Any, skip_special_tokens: bool = True) -> list[str]:
        """A text for each row of a list of lists, of a tensor, or of what `encode` returned."""
        return self._decoder.decode(ids, skip_special_tokens)

    def decode_stream(
        self,
        prompt_ids: Any = (),
        skip_special_tokens: bool = True,
        stop: str | Sequence[str] = (),
        stop_token_ids: Any = (),
        include_stop_str_in_output: bool = False,
    ) -> DecodeStream:
        """A stream for ids that arrive incrementally. It returns the text after the prompt's."""
        stops = stop, stop_token_ids, include_stop_str_in_output
        return DecodeStream(self._decoder, prompt_ids, skip_special_tokens, *stops)

    def step_streams(self, streams: Sequence[DecodeStream], ids: Any) -> list[str]:
        """`streams[i].step(ids[i])` for all of them at once."""
        return step_streams(self._decoder, streams, ids)

    def decode_step(
        self,
        ids: Any,
        states: Sequence[str | None] | None = None,
        *,
        prompt_ids: Any = None,
        skip_special_tokens: bool = True,
        stop: str | Sequence[str] = (),
        stop_token_ids: Any = (),
        include_stop_str_in_output: bool = False,
        flush: bool = False,
    ) -> StreamStep:
        """Steps streams whose `states` are strings, which any process with this model accepts."""
        options = skip_special_tokens, stop, stop_token_ids, include_stop_str_in_output
        return decode_step(self._decoder, ids, states, prompt_ids, flush, *options)

    def token_bytes(self, ids: Any) -> list[bytes]:
        """The bytes that each id adds in the middle of a text. They may be part of a character."""
        return self._decoder.get_token_bytes(ids)

    def token_ids(self, tokens: Iterable[str]) -> list[int | None]:
        """The inverse of `tokens`. A string that is not in the vocabulary gives None."""
        if isinstance(tokens, Iterable) and not isinstance(tokens, str):
            tokens = list(tokens)
            if all(isinstance(token, str) for token in tokens):
                return list(map(self._decoder.ids_by_token.get, tokens))
        raise InvalidRequestError("must be a list of strings", "tokens")

    def tokens(self, ids: Iterable[int]) -> list[str | None]:
        """Each id's string in the vocabulary. An unknown id gives None."""
        with suppress(TypeError):
            if min(ids := list(ids), default=0) >= 0:
                return self.model.reference.get_tokens(ids)
        raise InvalidRequestError("must be integers that are not negative", "ids")

    def usage(self) -> Usage:
        usage = self._engines.host.engine.get_usage()
        return usage._replace(gpu_failures=self._router.failure_count)
