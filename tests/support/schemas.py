"""Varied JSON Schemas, and a run of seeded samples over them."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from warmturn import FinishReason, Message


def record(required=None, **properties):
    names = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "a person": record(name=STRING, age={**INTEGER, "minimum": 0, "maximum": 120}, alive={"type": "boolean"}),
    "a review's verdict": record(mood={"enum": ["good", "bad", "très bien"]}, score={"type": "number", "maximum": 5}),
    "some colours": {"type": "array", "items": {**STRING, "maxLength": 12}, "minItems": 2, "maxItems": 4},
    "an event": record(day={**STRING, "format": "date"}, code={**STRING, "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "an order": record(["id"], id={**INTEGER, "multipleOf": 5}, note={"type": ["string", "null"]}),
    "a point": {"type": "array", "prefixItems": [INTEGER, {"type": "number"}], "items": False, "minItems": 2},
    "a shape": {"anyOf": [record(kind={"const": "circle"}, r=INTEGER), record(kind={"const": "square"}, side=INTEGER)]},
    "a small tree": {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": record(["n"], n=INTEGER, kids={"items": {"$ref": "#/$defs/node"}, "type": "array", "maxItems": 1})
        },
    },
    "a town with its country": record(town=STRING, country=record(name=STRING, code={**STRING, "minLength": 2})),
    "prices of fruit": {"type": "object", "additionalProperties": {"type": "number"}, "maxProperties": 3},
}


def count_valid_samples(client, count, **settings):
    """Fails on a reply that ends normally and is not valid. Returns how many end normally."""

    def sample(seed):
        subject, schema = list(SCHEMAS.items())[seed % len(SCHEMAS)]
        question = [Message("user", f"Describe {subject} in JSON.")]
        reply = client.chat_once(question, json_schema=schema, temperature=1, seed=seed, **settings)
        if ended := reply.finish.reason is FinishReason.END_OF_TURN:
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
        return ended

    with ThreadPoolExecutor(20) as pool:
        return sum(pool.map(sample, range(count)))
