"""A picture to draw a chart on."""

import io
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from graftd_protocol.colours import Colour
from graftd_protocol.paths import printable

INK: Colour = (40, 40, 40)
LETTER_HEIGHT = 10  # of a digit
_MOST_LETTERS = 300  # more would not fit, and a tensor's name may be of any length


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self._image = Image.new("RGB", (width, height), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(14)

    def fill(self, left: int, top: int, width: int, height: int, colour: Colour) -> None:
        self._image.paste(colour, (left, top, left + width, top + height))

    def paste(self, left: int, top: int, pixels: Any) -> None:
        self._image.paste(Image.fromarray(pixels), (left, top))

    def write(self, left: int, top: int, text: str, align: float = 0.0) -> int:
        """Draw text, with the share `align` of it left of `left`. Return where it ends."""
        text = printable(text[:_MOST_LETTERS])
        width = round(self._font.getlength(text))
        left = max(left - int(align * width), 0)
        self._draw.text((left, top + LETTER_HEIGHT), text, INK, self._font, anchor="ls")
        return left + width

    def png(self) -> bytes:
        file = io.BytesIO()
        self._image.save(file, "PNG")
        return file.getvalue()
