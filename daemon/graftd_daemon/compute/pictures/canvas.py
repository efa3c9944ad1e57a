"""Pixels, lettering and the PNG encoding."""

import struct
import zlib

import numpy as np

from graftd_protocol.colours import Colour

INK: Colour = (40, 40, 40)
_ZOOM = 2
LETTER_WIDTH, LETTER_HEIGHT = 4 * _ZOOM, 5 * _ZOOM

# Three pixels by five: each octal digit is one row.
_SHAPES = """
75557 26227 71747 71317 55711 74717 74757 71222 75757 75717 25755 65656 34443
65556 74647 74644 34553 55755 72227 11152 55655 44447 57755 65555 25552 65644
25573 65655 34216 72222 55557 55552 55775 55255 55222 71247 00002 00024 00700
02720 11244 00007 02020 64446 31113 24442 21112 07070 00000 61202
"""
_LETTERS = "0123456789abcdefghijklmnopqrstuvwxyz.,-+/_:[]()= ?"
_GLYPHS = dict(zip(_LETTERS, _SHAPES.split(), strict=True))


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width = width
        self.pixels = np.full((height, width, 3), 255, np.uint8)

    def fill(self, left: int, top: int, width: int, height: int, colour: Colour) -> None:
        self.pixels[top : top + height, left : left + width] = colour

    def write(self, left: int, top: int, text: str, align: float = 0.0) -> None:
        """`align` is the share of the text that lies left of `left`."""
        left = max(left - int(align * len(text) * LETTER_WIDTH), 0)
        for letter in text.lower()[: self.width // LETTER_WIDTH]:
            for y, row in enumerate(_GLYPHS.get(letter, _GLYPHS["?"])):
                for x in range(3):
                    if int(row) & 4 >> x:
                        self.fill(left + x * _ZOOM, top + y * _ZOOM, _ZOOM, _ZOOM, INK)
            left += LETTER_WIDTH

    def png(self) -> bytes:
        def chunk(kind: bytes, body: bytes) -> bytes:
            crc = zlib.crc32(kind + body)
            return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc)

        height = len(self.pixels)
        lines = np.pad(self.pixels.reshape(height, -1), ((0, 0), (1, 0)))  # 0: no filter
        return (
            b"\x89PNG\r\n\x1a\n"
            + chunk(b"IHDR", struct.pack(">IIBBBBB", self.width, height, 8, 2, 0, 0, 0))
            + chunk(b"IDAT", zlib.compress(lines.tobytes()))
            + chunk(b"IEND", b"")
        )
