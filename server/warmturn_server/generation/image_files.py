"""Checks the image files that callers send, and turns them into an encoder's tiles."""

import hashlib
import io
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import PIL.Image
from PIL import ExifTags

from warmturn_server.errors import invalid
from warmturn_server.generation.limits import (
    MAX_ASPECT_RATIO,
    MAX_IMAGE_BYTES,
    MAX_IMAGE_PIXELS,
    MAX_IMAGES,
    check_count,
)
from warmturn_server.models.image_format import ImageFormat
from warmturn_server.runtime.batch import Bytes
from warmturn_server.text.messages import Image, Message, images_of
from warmturn_server.util.fair_pool import current_tenant
from warmturn_server.util.tenant_semaphore import TenantSemaphore
from warmturn_server.util.workers import SMALL_BYTES, off_loop

_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
# By EXIF's orientation. Pillow's own function for this fails on EXIF that it cannot write back.
_TURN_NAMES = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
_TURNS = {number: PIL.Image.Transpose[name] for number, name in enumerate(_TURN_NAMES, 2)}
_TURNED_SIDEWAYS = 5, 6, 7, 8
_MOST_JPEG_SCANS = 1000  # each is a pass over the whole image. A progressive file has ten or so
_MOST_REMEMBERED = 4096

# Pillow refuses twice its limit, for each frame, as soon as it has read the size. Below that it only warns.
PIL.Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")

# By digest, since agents send all their images again in each request.
_sound: OrderedDict[str, Image] = OrderedDict()
_decoding = TenantSemaphore(2)  # the largest image takes a few hundred megabytes


async def inspected(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Returns messages whose images are known to decode, and have their digests and sizes."""
    images = images_of(messages)
    if all(image.digest for image in images):
        return messages
    check_count("messages", len(images), "images", MAX_IMAGES)
    for image in images:
        check_count(image.place, len(image.data), "bytes", MAX_IMAGE_BYTES)
    found = iter([image if image.digest else await _inspected(image) for image in images])
    return tuple(
        replace(message, images=tuple(next(found) for _ in message.images)) if message.images else message
        for message in messages
    )


def tiles_of(data: bytes, images: ImageFormat) -> list[Bytes]:
    """Decodes a sound file, and returns its tiles as [height, width, channels]."""
    with PIL.Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as file:
        file.load()
        turn, picture = _TURNS.get(_orientation(file)), _in_rgb(file)
        picture = picture if turn is None else picture.transpose(turn)
        tiling = images.tiling(*picture.size)
        for size in tiling.sizes:
            picture = picture.resize(size, images.resample)
    (columns, rows), pixels = tiling.grid, np.asarray(picture)
    tiles = [tile for row in np.split(pixels, rows) for tile in np.split(row, columns, axis=1)]
    if tiling.num_tiles > 1:
        tiles.append(np.asarray(picture.resize((images.tile_side,) * 2, images.resample)))
    return tiles


async def _inspected(image: Image) -> Image:
    salt = current_tenant.get().encode() + b"/"  # no tenant's storage or timing depends on another's images

    def digest_of() -> str:
        (hashed := hashlib.sha256(salt)).update(image.data)
        return hashed.hexdigest()

    digest = await off_loop(len(image.data) // 64, digest_of)
    if not (known := _sound.get(digest)):
        async with _decoding.hold():
            known = await off_loop(SMALL_BYTES + 1, _describe, image)  # a small file may hold a large image
    _sound[digest] = known
    _sound.move_to_end(digest)
    if len(_sound) > _MOST_REMEMBERED:
        _sound.popitem(last=False)
    return replace(known, at=image.at, digest=digest, data=image.data)


def _describe(image: Image) -> Image:
    """Checks a file's header, and then decodes it. Returns its type and sizes."""
    with _naming_faults(image.place):
        file = PIL.Image.open(io.BytesIO(image.data), formats=list(_MEDIA_TYPES))
    with file:
        width, height = file.size
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise invalid(
                image.place, f"is {width} by {height} pixels: a side may be up to {MAX_ASPECT_RATIO} times the other"
            )
        media_type = _MEDIA_TYPES.get(file.format or "", "image/jpeg")  # phones' JPEGs may be of the format MPO
        if media_type == "image/jpeg":
            check_count(image.place, image.data.count(b"\xff\xda"), "scans", _MOST_JPEG_SCANS)
        with _naming_faults(image.place):
            file.draft(None, (1, 1))  # a JPEG is still read to its end, but at an eighth of its size
            file.load()
            is_sideways = _orientation(file) in _TURNED_SIDEWAYS
    width, height = (height, width) if is_sideways else (width, height)
    return Image(media_type=media_type, width=width, height=height, size=len(image.data))


@contextmanager
def _naming_faults(place: str) -> Iterator[None]:
    try:
        yield
    except PIL.UnidentifiedImageError:
        raise invalid(place, "is not a PNG, JPEG, WebP or GIF file, or its start is damaged") from None
    except PIL.Image.DecompressionBombError:
        raise invalid(place, f"has more than {MAX_IMAGE_PIXELS} pixels, which is the limit: scale it down") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise invalid(place, f"is an image that is cut short or damaged ({error!s:.100})") from None


def _orientation(file: PIL.Image.Image) -> int:
    """Returns EXIF's orientation. As in a browser, damaged EXIF counts as none."""
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Converts an image as a browser shows it on a white page."""
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    page, picture = PIL.Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    page.paste(picture, mask=picture)
    return page
