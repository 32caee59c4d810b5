"""The numbers that an image file stores.

Pillow gives what should be shown: it stretches few bits to 8, cuts 16-bit colour down to 8, and inverts files in which
0 is white. Stretching and, except in a PBM, inverting are undone here. What it cuts down or cannot open is read by
OpenCV.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats.array import AnyArray
from shmfeed.formats.images import decoding, headers
from shmfeed.formats.images.headers import BITS, HEIGHT, PHOTOMETRIC, PLANAR, SAMPLE_FORMAT, SAMPLES, WIDTH, bytes_at
from shmfeed.formats.images.orientation import QUARTER_TURNS, Stance, fill_upright

# Masks of several types are all given the first of these that any has.
_TYPES = ("f8", "f4", "u4", "i4", "u2", "i1", "u1")
# The bits of red, green and blue in pixels of two bytes, by Pillow's raw mode.
_PACKED_COLOUR = {"BGR;15": (5, 5, 5), "BGR;16": (5, 6, 5), "BGRA;15Z": (5, 5, 5, 1)}


class MaskType(NamedTuple):
    channels: int
    dtype: str


def common_type(types: Sequence[MaskType]) -> tuple[int, np.dtype[Any]]:
    """The channels and type that hold the stored values of these files."""
    dtype = min((each.dtype for each in types), key=_TYPES.index, default="u1")
    # Files in colour may be grey all over, so one grey file decides.
    return min((each.channels for each in types), default=1), np.dtype(dtype)


class Mask(ABC):
    """A file whose header has been read. A bad file raises whatever its decoder raises."""

    format: str
    stance: Stance
    #: Without alpha.
    channels: int
    has_alpha: bool
    palette = False

    @abstractmethod
    def type(self) -> MaskType: ...

    @abstractmethod
    def heap_bytes(self, size: tuple[int, int]) -> int:
        """The most that decoding it takes."""

    @abstractmethod
    def read(self) -> tuple[AnyArray, int | None]:
        """The values, as (height, width, channels and any alpha), and the EXIF orientation still to be applied."""

    def read_into(self, out: AnyArray) -> None:
        values, orientation = self.read()
        fill_upright(out, orientation, partial(_pick_into, values[..., : self.channels], self.palette))


def refuse_drawn_in_alpha(paths: Iterable[str]) -> None:
    """Raise if every file is of one colour, and an alpha varies. One alone may be a tile with a hole in its data."""
    drawn = None
    for path in paths:
        # A bad file is reported when it is read.
        with suppress(Exception), open(path, "rb") as file:
            mask = open_mask(file)
            if not mask.has_alpha:
                return
            values = mask.read()[0]
            varies = (values != values[0, 0]).any(axis=(0, 1))
            if varies[: mask.channels].any():
                return
            drawn = path if varies.any() else drawn
    if drawn:
        raise DataError(
            f"{drawn} and the masks with it are each of one colour, and drawn in the alpha channel, which is "
            "dropped. Save that channel as a grey image."
        )


def open_mask(file: BinaryIO) -> Mask:
    try:
        image = headers.open_image(file)
    except headers.UnknownTiffError:
        return WideTiff(file)
    mask = PillowMask(image, file)
    return WideTiff(file) if image.format == "TIFF" and mask.cut_down else mask


class PillowMask(Mask):
    def __init__(self, image: Any, file: BinaryIO) -> None:
        if image.format in headers.PICTURE_FORMATS:
            raise ValueError(f"the stored values of {image.format} files cannot be read. Save the mask as PNG")
        self.image, self.file = image, file
        self.format, self.stance = image.format, Stance.of(image)
        self.palette = image.mode in ("P", "PA")
        self.has_alpha = image.mode in ("LA", "PA", "RGBA")
        self.bits = _bits_of(image, file)
        self.cut_down = self.bits > 8 and image.mode[0] not in "IF"
        grey = image.mode[0] in "1LPIF" and image.mode != "LAB"
        # Pillow opens a PNG of 16-bit grey and alpha as RGBA.
        self.channels = 1 if grey or headers.raw_mode(image) == "LA;16B" else 4 if image.mode == "CMYK" else 3

    def type(self) -> MaskType:
        dtype = {"F": "f4", "I": "i4"}.get(self.image.mode, "u2" if self.bits > 8 else "u1")
        if (other := self._other_sign()) and not _fits(self.read()[0], dtype):
            dtype = other
        return MaskType(self.channels, dtype)

    def heap_bytes(self, size: tuple[int, int]) -> int:
        heap = decoding.heap_bytes(self.image, 7 if self.image.mode in ("1", "L", "P") else 14)
        return 2 * heap if self.cut_down else heap

    def _other_sign(self) -> str | None:
        """The file's type, where Pillow reads its bits into one of the other sign."""
        if self.image.format != "TIFF":
            return None
        return {(8, 2): "i1", (32, 1): "u4"}.get((self.bits, self.image.tag_v2.get(SAMPLE_FORMAT, (1,))[0]))

    def read(self) -> tuple[AnyArray, int | None]:
        image = self.image
        if image.format in decoding.JPEG_FORMATS:
            decoding.refuse_lost_pixels(bytes_at(self.file, 0, -1))
        if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
            raise ValueError("it has several frames, and a mask is one image. Save each frame to a file of its own")
        if image.format == "PPM" and image.mode not in ("1", "F"):
            values = _netpbm_values(image, self.file)
        elif self.cut_down:
            values = _opencv_values(self.file, self.channels, "u2")
        else:
            values = self._pillow_values()
        if image.format == "GIF" and self.palette:
            _refuse_renumbered(image, values)
        # Pillow has turned a TIFF upright, and dropped the tag.
        return values, image.getexif().get(headers.ORIENTATION)

    def _pillow_values(self) -> AnyArray:
        packing, other_sign = headers.raw_mode(self.image), self._other_sign()
        if packing.startswith("RGBa"):
            # It would divide the colours by their alpha.
            headers.unpack_as(self.image, packing.replace("a", "A"))
        image = headers.mended(self.image, self.file)
        values: AnyArray = np.atleast_3d(np.asarray(image))
        if image.mode == "1":
            values = (values.view(np.uint8) != 0).view(np.uint8)
        elif image.format == "JPEG2000":
            values = values >> (8 * values.itemsize - self.bits)
        elif packing in _PACKED_COLOUR:
            values = values >> (8 - np.array(_PACKED_COLOUR[packing], np.uint8))
        elif image.mode == "L" and self.bits < 8:
            values = values >> (8 - self.bits)
        # Pillow stores True as 0 in a PBM, where 1 is black, so there its reading gives back what was saved.
        if re.fullmatch(r"[1L];[24]?IR?", packing) and image.format != "PPM":
            values = (1 if image.mode == "1" else 2**self.bits - 1) - values
        return values.view(other_sign) if other_sign else values


class WideTiff(Mask):
    """A TIFF whose pixels are too wide for Pillow: colour in 16 or 32 bits, or float64."""

    format = "TIFF"

    def __init__(self, file: BinaryIO) -> None:
        tags = headers.tiff_tags(file)
        if WIDTH not in tags or HEIGHT not in tags:
            raise ValueError("its TIFF header is truncated or damaged")
        headers.check_size(tags[WIDTH], tags[HEIGHT])
        self.file, self.pixels = file, tags[WIDTH] * tags[HEIGHT]
        turned, wider_by = tags.get(headers.ORIENTATION) in QUARTER_TURNS, tags[WIDTH] - tags[HEIGHT]
        self.stance = Stance(turned, -wider_by if turned else wider_by)
        self.bits, samples = tags.get(BITS, (1,))[0], tags.get(SAMPLES, 1)
        self.channels, self.has_alpha = 1 if samples == 1 else 3, samples == 4
        self.stored = {1: "u", 2: "i", 3: "f"}.get(tags.get(SAMPLE_FORMAT, (1,))[0], "?") + str(self.bits // 8)
        interleaved_colour = samples in (3, 4) and tags.get(PHOTOMETRIC) == 2 and tags.get(PLANAR, 1) == 1
        if self.bits < 16 or self.bits % 8 or self.stored not in (*_TYPES, "i2"):
            raise ValueError(f"neither Pillow nor OpenCV reads its {samples} channel(s) of {self.bits} bits")
        if samples > 1 and not interleaved_colour:
            raise ValueError(f"its {samples} channels of {self.bits} bits can be read only as interleaved RGB")

    def type(self) -> MaskType:
        return MaskType(self.channels, "i4" if self.stored == "i2" else self.stored)

    def heap_bytes(self, size: tuple[int, int]) -> int:
        # OpenCV's strips and its result, and that in our order of channels, with alpha.
        return int(3 * self.pixels * (self.channels + 1) * self.bits // 8)

    def read(self) -> tuple[AnyArray, int | None]:
        # OpenCV turns a TIFF upright.
        return _opencv_values(self.file, self.channels, self.stored), None


def _bits_of(image: Any, file: BinaryIO) -> int:
    """The bits of each stored value, where that is not 8."""
    match image.format:
        case "TIFF":
            return int(image.tag_v2.get(BITS, (1,))[0])
        case "PNG":
            return bytes_at(file, 24, 1)[0]
        case "PPM":
            return _netpbm_maximum(image).bit_length()
        case "SGI":
            return 8 * bytes_at(file, 3, 1)[0]
        case "SUN":
            return min(bytes_at(file, 15, 1)[0], 8)
        case "AVIF":
            flags = _after(file, b"av1C")[2]
            return 12 if flags & 0x20 else 10 if flags & 0x40 else 8
        case "JPEG2000":
            depth = _after(file, b"\xff\x4f\xff\x51")[38]
            if depth & 0x80:
                raise ValueError("Pillow and OpenCV shift its signed values. Save the mask as TIFF")
            return depth + 1
    return 8


def _after(file: BinaryIO, marker: bytes) -> bytes:
    """What follows a marker in the header."""
    header = bytes_at(file, 0, 1 << 20)
    return header[header.index(marker) + len(marker) :]


def _netpbm_maximum(image: Any) -> int:
    decoder, _, _, arguments = image.tile[0]
    if decoder != "raw" and image.mode != "1":
        return int(arguments[-1])
    return 65535 if image.mode == "I" else 255


def _netpbm_values(image: Any, file: BinaryIO) -> AnyArray:
    """PGM and PPM are a header, and then the numbers as bytes or as text."""
    decoder, _, offset, _ = image.tile[0]
    shape = (image.height, image.width, len(image.getbands()))
    count, data = int(np.prod(shape)), bytes_at(file, offset, -1)
    if decoder == "ppm_plain":
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", data), np.int32, sep=" ")
    else:
        dtype = np.dtype(">u2" if _netpbm_maximum(image) > 255 else "u1")
        values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if len(values) < count:
        raise ValueError("it is truncated")
    return values[:count].reshape(shape)


def _opencv_values(file: BinaryIO, channels: int, dtype: str) -> AnyArray:
    values = np.atleast_3d(headers.read_with_opencv(file))
    if values.dtype != dtype or values.shape[2] < channels:
        raise ValueError(f"neither Pillow nor OpenCV keeps its {channels} channel(s) of {np.dtype(dtype)}")
    # From BGR, with or without alpha. It repeats grey three times where there is alpha.
    colours = [2, 1, 0][-channels:]
    return values[..., [*colours, 3] if values.shape[2] == 4 else colours]


def _refuse_renumbered(image: Any, indices: AnyArray) -> None:
    """Pillow saves a grey GIF with a palette of the levels that occur, so classes 0 and 5 get the indices 0 and 1."""
    palette, count = np.reshape(image.getpalette(), (-1, 3)), int(indices.max()) + 1
    levels = palette[:count, 0].tolist()
    only_used_greys = (palette == palette[:, :1]).all() and not palette[count:].any()
    # Black and white are 0 and 1, as in any mask of one bit.
    if only_used_greys and levels not in (list(range(count)), [0, 255]):
        # Not a DataError, since skipping would lose every mask with certain classes.
        raise UsageError(
            f"its classes may be its grey levels, {levels!s:.40}, or their places in its palette. Save the masks as "
            'PNG, after Pillow\'s convert("L") for the levels.'
        )


def _fits(values: AnyArray, dtype: Any) -> bool:
    return np.can_cast(values.dtype, dtype) or bool((values.astype(dtype) == values).all())


def _pick_into(values: AnyArray, palette: bool, out: AnyArray) -> None:
    """Take the stored pixel under the centre of each pixel of `out`."""
    channels = out.shape[2]
    if values.shape[2] > channels and (values != values[..., :1]).any():
        raise ValueError(f"it is in RGB colour or CMYK, but other masks have {channels} channel(s)")
    if values.shape[2] < channels and (palette or values.shape[2] > 1):
        raise ValueError(f"it has {'a palette' if palette else 'RGB colour'}, but other masks have {channels} channels")
    if not _fits(values, out.dtype):
        raise ValueError(f"its values go from {values.min()} to {values.max()}, but other masks are {out.dtype}")
    for axis in (0, 1):
        count = out.shape[axis]
        values = values.take((2 * np.arange(count) + 1) * values.shape[axis] // (2 * count), axis)
    out[...] = values if values.shape[2] == channels else values[..., :1]
