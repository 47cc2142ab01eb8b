"""The tokens that stand for an image in each family's prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmturn_server.models.image_format import ImageFamily, ImageFormat
from warmturn_server.runtime.prompt import Images, ImageSpan
from warmturn_server.text.messages import Image
from warmturn_server.text.tokenizer import Tokenizer


class _Tokens(NamedTuple):
    marker: str  # that a chat template writes for an image
    placeholders: tuple[str, ...]  # for its embeddings. The first that the tokenizer has is used
    expanded: str  # what the marker becomes, with {} for the placeholders of the whole image
    inline: str = "{}"  # what goes into the text, around the marker, if the template writes none


_IDEFICS_EDGE = "<fake_token_around_image>"
_TOKENS = {
    ImageFamily.IDEFICS3: _Tokens("<image>", ("<image>",), f"{_IDEFICS_EDGE}<global-img>{{}}{_IDEFICS_EDGE}"),
    ImageFamily.QWEN3_5: _Tokens("<|image_pad|>", ("<|image_pad|>",), "{}", "<|vision_start|>{}<|vision_end|>"),
    # GGUF's vocabulary may end before the first. The model reads neither.
    ImageFamily.GEMMA3: _Tokens(
        "<start_of_image>", ("<image_soft_token>", "<pad>"), "\n\n<start_of_image>{}<end_of_image>\n\n"
    ),
    ImageFamily.GEMMA4: _Tokens("<|image|>", ("<|image|>",), "<|image>{}<image|>"),
}


class ImageMarkup:
    """Expands images in two steps, so that their many placeholders are never rendered or tokenized."""

    def __init__(self, images: ImageFormat, tokenizer: Tokenizer, num_token_ids: int) -> None:
        """Raises LookupError if the tokenizer lacks a token."""
        self.format, self._tokenizer, tokens = images, tokenizer, _TOKENS[images.family]
        known = {text for text, token_id in tokenizer.control_ids.items() if token_id < num_token_ids}
        self._placeholder = next((text for text in tokens.placeholders if text in known), tokens.placeholders[0])
        if missing := {tokens.marker, self._placeholder} - known:
            raise LookupError(f"its tokenizer has no control token {min(missing)}")
        self._placeholder_id, self._expanded = tokenizer.control_ids[self._placeholder], tokens.expanded
        self.marker, self.inline = tokens.marker, tokens.inline.format(tokens.marker)

    def mark_tiles(self, pieces: Sequence[str], images: Sequence[Image]) -> list[str]:
        """Replaces each marker among a template's pieces with its image's markup, with one placeholder for a tile."""
        marked, unused = [pieces[0]], iter(images)
        for token, text in zip(pieces[1::2], pieces[2::2], strict=True):
            if token == self.marker:
                before, *rest = self._tokenizer.split_marked_up(self._markup(next(unused)))
                marked[-1] += before
                marked += *rest[:-1], rest[-1] + text
            else:
                marked += token, text
        return marked

    def tiles(self, images: Sequence[Image]) -> Iterator[ImageSpan]:
        """Yields the span of each tile, without its start."""
        for image in images:
            tiling = self.format.tiling(image.width, image.height)
            columns, rows = tiling.tokens
            yield from (ImageSpan(0, columns * rows, columns, image.digest, tile) for tile in range(tiling.num_tiles))

    def expand(self, token_ids: Sequence[int], tiles: Iterator[ImageSpan]) -> list[int]:
        """Repeats each placeholder for all tokens of the next of `tiles`."""
        expanded: list[int] = []
        for token_id in token_ids:
            expanded += [token_id] * (next(tiles).length if token_id == self._placeholder_id else 1)
        return expanded

    def spans(self, token_ids: list[int], images: Sequence[Image]) -> Images:
        """Finds the tiles of these images in their expanded prompt, or in a prefix of that."""
        spans: list[ImageSpan] = []
        for tile in self.tiles(images):
            try:
                spans.append(tile._replace(start=token_ids.index(self._placeholder_id, spans[-1].stop if spans else 0)))
            except ValueError:
                break
        return tuple(spans)

    def is_marked(self, pieces: Sequence[str], num_images: int) -> bool:
        """Returns whether a template's pieces have a marker for each image, and nothing that could be taken for one."""
        return [token for token in pieces[1::2] if token in (self.marker, self._placeholder)] == [
            self.marker
        ] * num_images

    def _markup(self, image: Image) -> str:
        whole, tiling = self._expanded.format(self._placeholder), self.format.tiling(image.width, image.height)
        if tiling.num_tiles == 1:
            return whole
        columns, rows = (range(1, count + 1) for count in tiling.grid)
        lines = ("".join(f"{_IDEFICS_EDGE}<row_{y}_col_{x}>{self._placeholder}" for x in columns) for y in rows)
        return "\n".join([*lines, "", whole])
