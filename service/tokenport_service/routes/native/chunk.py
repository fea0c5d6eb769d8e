"""`/v1/chunk`."""

from tokenport import ChunkOptions, InvalidRequestError
from tokenport_service.http.route import Job, Request
from tokenport_service.operations.chunk import FindChunks
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.native.bodies import NativeRequest, NativeSchema, read_text_request
from tokenport_service.wire.json.records import dump_chunks
from tokenport_service.wire.json.writer import build_json_response


class ChunkRequest(ChunkOptions, NativeRequest):
    """Texts, and the token limit of a chunk."""

    texts: str | list[str]
    """One string is a batch of one."""


class Chunk(NativeSchema):
    text: str
    start: int
    end: int
    count: int
    """The token count of `text`, encoded by itself after any prompt."""


class ChunkReply(NativeSchema):
    chunks: list[list[Chunk]]
    """A list for each text. It is empty for a text that is all whitespace."""


FIELDS = frozenset(ChunkRequest.model_fields)
EXAMPLES = {"One text": {"texts": "The tide came in. The boats left.", "max_length": 8}}
ROUTES = RouteGroup()


@ROUTES.add("/v1/chunk", ChunkRequest, ChunkReply, EXAMPLES)
def parse_chunk(request: Request) -> Job:
    """Split texts into chunks of at most `max_length` tokens.

    Each ends at the strongest boundary that leaves it at least half full: Markdown heading,
    paragraph, line, sentence, word, token. Fenced code stays whole if it fits.
    """
    options, max_bytes = read_text_request(request, FIELDS), request.settings.max_reply_bytes
    model = request.select_model(options.pop("model", None))
    if (texts := options.pop("texts", None)) is None:
        raise InvalidRequestError("required, as a string or a list of strings", "texts")
    chunking = FindChunks(model, texts, options)
    return Job(chunking, lambda rows: build_json_response({"chunks": dump_chunks(rows, max_bytes)}))
