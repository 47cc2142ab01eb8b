"""The JSON Schemas that pydantic writes for everyday types. zod/schemas.mjs has the like for zod."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


class Owner(BaseModel, extra="forbid"):
    """Keeps pets."""

    pets: list[Dog] = Field(max_length=2, examples=[[]])
    nickname: str | None = Field(None, deprecated=True)


class Tree(BaseModel):
    value: int
    left: "Tree | None" = None


class Point(NamedTuple):
    x: float
    y: float


TYPES = {
    "text": str,
    "short text": Annotated[str, Field(min_length=2, max_length=5)],
    "code": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    "password": Annotated[str, pydantic.WithJsonSchema({"type": "string", "pattern": r"^(?=.*\d).{8,}$"})],
    "integer": int,
    "percentage": Annotated[int, Field(ge=0, le=100, multiple_of=5)],
    "float": float,
    "positive float": pydantic.PositiveFloat,
    "decimal": decimal.Decimal,
    "flag": bool,
    "nothing": None,
    "anything": Any,
    "bytes": bytes,
    "base64": pydantic.Base64Str,
    "secret": pydantic.SecretStr,
    "json text": pydantic.Json[list[int]],
    "path": pathlib.Path,
    "url": pydantic.HttpUrl,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "address": ipaddress.IPv4Address,
    "any address": pydantic.IPvAnyAddress,
    "date": datetime.date,
    "time": datetime.time,
    "moment": datetime.datetime,
    "duration": datetime.timedelta,
    "enum": Colour,
    "int enum": Level,
    "literal": Literal["a", "b c", 3],
    "optional": str | None,
    "union": int | list[str],
    "list": list[int],
    "matrix": list[list[float]],
    "set": set[int],
    "tuple": tuple[int, str],
    "named tuple": Point,
    "dict": dict[str, int],
    "dict by enum": dict[Colour, int],
    "dict by pattern": dict[Annotated[str, Field(pattern="^[a-z]+$")], bool],
    "dict by short key": dict[Annotated[str, Field(max_length=3)], bool],
    "model": Owner,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive": Tree,
}


def pydantic_schemas():
    return {name: pydantic.TypeAdapter(kind).json_schema() for name, kind in TYPES.items()}
