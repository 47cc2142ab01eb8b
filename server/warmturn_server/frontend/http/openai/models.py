"""/v1/models and /v1/embeddings."""

import base64
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from warmturn_server.errors import quoted
from warmturn_server.frontend.http import fields
from warmturn_server.frontend.http.errors import HttpError, bad_value, not_found
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.generation.limits import MAX_EMBED_TEXTS
from warmturn_server.generation.scoring import Vectors
from warmturn_server.models.compiled_model import Output
from warmturn_server.models.files import Json

_STARTED_AT = int(time.time())
_TOKEN_IDS_PROBLEM = (
    "has token ids, which clients make with OpenAI's tokenizer and not this model's: send text, which in LangChain "
    "takes check_embedding_ctx_length=False. gRPC's Embed takes this model's own ids"
)


class _EmbeddingRequest(Struct, kw_only=True):
    model: str
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def list_models(http: Exchange) -> None:
    """Lists the one model that the server runs."""
    await http.send_json({"object": "list", "data": [_describe(http)]})


async def retrieve_model(http: Exchange) -> None:
    """Describes the model, if it has the given name."""
    if (name := http.request.path_params["model"]) != http.backend.model.identity.name:
        raise not_found("model", name, "model")
    await http.send_json(_describe(http))


async def embed(http: Exchange) -> None:
    """Returns each input's embedding, pooled as the model says and at unit length."""

    def read(body: Json) -> tuple[_EmbeddingRequest, list[str]]:
        request = http.fields.read(body, _EmbeddingRequest)
        inputs = fields.read_texts(request.input, "input", MAX_EMBED_TEXTS)
        if not (texts := [own for own in inputs if isinstance(own, str)]):
            raise bad_value("input", _TOKEN_IDS_PROBLEM)
        return request, texts

    async def keep(vectors: Vectors) -> None:
        http.hold(vectors.rows.nbytes)
        found.append(vectors)

    request, texts = await http.read(read)
    model = http.backend.model
    # Any name will do for a reply, but a vector is useless beside those of the model that the caller meant.
    if request.model != (name := model.identity.name):
        message = f"model {quoted(request.model)} was not found: for this server's embeddings, name {quoted(name)}"
        raise HttpError(404, "model_not_found", message, "model")
    scorer, found = http.backend.scorer(http.tenant), list[Vectors]()
    width = http.backend.engine.facts.output_widths.get(Output.HIDDEN_STATES)
    if width and request.dimensions not in (None, width):
        raise bad_value("dimensions", f"can only be {width} for this model, not {request.dimensions}")
    await scorer.embed(texts, (), model.compiled.embedding, None, True, keep)
    body = _encode(found, name, is_base64=request.encoding_format == "base64")
    await http.send_json_in_parts(body)


def _encode(found: Sequence[Vectors], model: str, *, is_base64: bool) -> Iterator[bytes]:
    """Yields the response a vector at a time. As decimals, the whole may take a hundred megabytes."""
    count = sum(vectors.token_count for vectors in found)
    head = {"object": "list", "model": model, "usage": {"prompt_tokens": count, "total_tokens": count}}
    yield msgspec.json.encode(head).removesuffix(b"}") + b',"data":['
    for index, vectors in enumerate(found):
        row = vectors.rows[0].astype("<f4")
        embedding = base64.b64encode(row.tobytes()).decode() if is_base64 else row.tolist()
        yield b"," * bool(index) + msgspec.json.encode({"object": "embedding", "index": index, "embedding": embedding})
    yield b"]}"


def _describe(http: Exchange) -> Json:
    """`max_model_len` is vLLM's field, which tools read for the longest prompt and reply that fit."""
    about = {"id": http.backend.model.identity.name, "object": "model", "created": _STARTED_AT, "owned_by": "warmturn"}
    return {**about, "max_model_len": http.backend.generator.max_length}


ENDPOINTS = [
    Endpoint("GET", "/v1/models", "ListModels", list_models, is_quota_exempt=True),
    Endpoint("GET", "/v1/models/{model:path}", "RetrieveModel", retrieve_model, is_quota_exempt=True),
    Endpoint("POST", "/v1/embeddings", "CreateEmbedding", embed, field_names={"texts": "input", "token_ids": "input"}),
]
