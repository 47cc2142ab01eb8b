"""/v1/models, /v1/embeddings and /v1/rerank."""

import base64
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct

from warmturn_server.frontend.http import fields
from warmturn_server.frontend.http.errors import bad_value, not_found
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.generation.embeddings import EmbedOrder, Vectors
from warmturn_server.generation.limits import MAX_EMBED_TEXTS, check_count
from warmturn_server.generation.registry import AnyModel
from warmturn_server.models.files import Json

_STARTED_AT = int(time.time())
_TOKEN_IDS_PROBLEM = (
    "has token ids, which clients make with OpenAI's tokenizer and not this model's: send text, which in LangChain "
    "takes check_embedding_ctx_length=False. gRPC's Embed takes this model's own ids"
)


class _Cutting(Struct, kw_only=True):
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to say the same

    @property
    def cuts(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class _EmbeddingRequest(_Cutting, kw_only=True):
    model: str
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str = ""


class _Document(Struct):
    text: str


class _RerankRequest(_Cutting, kw_only=True):
    query: str
    documents: list[str | _Document]
    model: str = ""
    top_n: int = 0
    return_documents: bool = False


async def list_models(http: Exchange) -> None:
    """Lists the models that the caller may use."""
    await http.send_json({"object": "list", "data": list(map(_describe, http.backend.models.visible()))})


async def retrieve_model(http: Exchange) -> None:
    """Describes a model."""
    await http.send_json(_describe(http.backend.models.find(http.request.path_params["model"] or "/")))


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
    # Any name may do for a reply, but a vector is useless beside those of the model that the caller meant.
    if not request.model:
        raise not_found("model", "", "model")
    model, found = http.backend.models.embedder(request.model), list[Vectors]()
    order = EmbedOrder(texts, (), None, True, request.dimensions, request.prompt_name, request.cuts)
    await http.backend.embed(model, order, http.tenant, keep)
    await http.send_json_in_parts(_encode(found, model.name, is_base64=request.encoding_format == "base64"))


async def rerank(http: Exchange) -> None:
    """Orders documents by their scores, in the form that Cohere, Jina and vLLM share."""
    request = await http.read(partial(http.fields.read, kind=_RerankRequest))
    check_count("documents", len(request.documents), "entries", MAX_EMBED_TEXTS)
    model, throttle = http.backend.models.reranker(request.model), http.backend.throttle(http.tenant)
    documents = [own if isinstance(own, str) else own.text for own in request.documents]
    ranking = await model.rerank(request.query, documents, request.top_n, request.cuts, throttle)
    results = [
        {
            "index": index,
            "relevance_score": score,
            **({"document": {"text": documents[index]}} if request.return_documents else {}),
        }
        for index, score in ranking.results
    ]
    body = {"id": f"rerank-{secrets.token_hex(12)}", "model": model.name, "results": results}
    await http.send_json(
        body | {"usage": {"total_tokens": ranking.token_count}}, http.body_size * request.return_documents
    )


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


def _describe(model: AnyModel) -> Json:
    """`max_model_len` and `parent` are vLLM's fields: the longest prompt and reply that fit, and an adapter's base."""
    about = {"id": model.name, "object": "model", "created": _STARTED_AT, "owned_by": "warmturn"}
    parent = model.served.name if model.served.name != model.name else None
    return {**about, "max_model_len": model.max_length, "parent": parent, "kind": model.served.kind}


ENDPOINTS = [
    Endpoint("GET", "/v1/models", "ListModels", list_models, is_quota_exempt=True),
    Endpoint("GET", "/v1/models/{model:path}", "RetrieveModel", retrieve_model, is_quota_exempt=True),
    Endpoint("POST", "/v1/embeddings", "CreateEmbedding", embed, field_names={"texts": "input", "token_ids": "input"}),
    Endpoint("POST", "/v1/rerank", "CreateReranking", rerank),
]
