"""Keeps the room that requests have for images from being used for anything else, which costs far more to parse."""

from google.protobuf.descriptor import Descriptor

from warmturn_server.errors import invalid

# The way to an image's bytes, by the names of fields.
_PATH = "messages", "parts", "image"
_MOST_FIELDS = 1 << 16
_VARINT, _LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def check_size(data: bytes, kind: Descriptor, limit: int) -> None:
    """Raises if a serialized request has more than `limit` bytes beside its images."""
    if len(data) - _image_bytes(data, kind) > limit:
        raise invalid("request", f"has over {limit} bytes beside its images, which is the limit (--max-message-size)")


def _image_bytes(data: bytes, kind: Descriptor) -> int:
    """Counts the bytes of images among the first fields. It stops at anything malformed."""
    position = total = 0
    inside: list[tuple[Descriptor, int]] = [(kind, len(data))]  # each message that has begun, and its end

    def varint() -> int:
        nonlocal position
        value = 0
        for shift, byte in enumerate(data[position : position + 10]):
            value, position = value | (byte & 127) << 7 * shift, position + 1
            if byte < 128:
                break
        return value

    for _ in range(_MOST_FIELDS):
        while inside and position >= inside[-1][1]:
            inside.pop()
        if not inside:
            break
        (own, end), (number, wire_type) = inside[-1], divmod(varint(), 8)
        if wire_type == _VARINT:
            varint()
        if wire_type != _LENGTH:
            position += _FIXED_SIZES.get(wire_type, 0)
            continue
        length, field = varint(), own.fields_by_name.get(_PATH[len(inside) - 1])
        if position + length > end:
            break
        if field and field.number == number and field.message_type:
            inside.append((field.message_type, position + length))
        else:
            total += length * bool(field and field.number == number)
            position += length
    return total
