"""One image file to one row. Pillow reads headers and most formats, simplejpeg JPEG; OpenCV resizes."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shmfeed.errors import import_extra
from shmfeed.sources.array import AnyArray

# Pillow knows many more, and hands some of them to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
# Below Pillow's own limit, so that there is one limit and one message.
MAX_PIXELS = 150_000_000
# Bilinear sampling skips pixels once it shrinks by more than 2. A little more keeps 500 to 224 in one step.
MAX_BILINEAR = 2.3
# Pages of the libraries' state that a forked worker writes to.
LIBRARY_BYTES = 2 << 20

_ORIENTATION = 0x0112
# For each EXIF orientation: whether the axes swap, and then the step along rows and along columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# libjpeg's words for lost pixels, which Pillow would fill in without a sign.
_DAMAGED = re.compile("premature end of data|bad Huffman|bad arithmetic|instead of RST")


class Header(NamedTuple):
    #: Pillow's name for the type of its pixels.
    pixels: str
    #: The most heap that decoding it takes.
    scratch_bytes: int


@cache
def pillow() -> Any:
    for plugin in ("Jpeg", "Png", "WebP", "Bmp", "Tiff", "Gif", "Ppm"):
        import_extra(f"PIL.{plugin}ImagePlugin", "images", "shmfeed.images")
    return import_extra("PIL.Image", "images", "shmfeed.images")


@cache
def _opencv() -> Any:
    cv2 = import_extra("cv2", "images", "shmfeed.images")
    cv2.setNumThreads(1)
    return cv2


@cache
def _turbo() -> Any:
    return import_extra("simplejpeg", "images", "shmfeed.images")


def load_libraries() -> None:
    pillow(), _opencv(), _turbo()


def _open(file: BinaryIO) -> Any:
    """Read the header alone."""
    try:
        image = pillow().open(file, formats=FORMATS)
    except pillow().UnidentifiedImageError:
        raise ValueError(f"it has no sound header of {', '.join(FORMATS)}") from None
    except pillow().DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MAX_PIXELS:,} pixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"its header claims {image.size}, more than the limit of {MAX_PIXELS:,} pixels")
    return image


def _is_plain_jpeg(image: Any) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def _jpeg_divisor(image: Any, height: int, width: int) -> int:
    """How much libjpeg may shrink it without going below a size. Its other scales are slower than none."""
    for divisor in (8, 4, 2):
        # It pads each side to a multiple of the divisor, which must move no pixel by more than half.
        sides = (image.height, height), (image.width, width)
        if all(side >= divisor * wanted and side >= 2 * wanted * (-side % divisor) for side, wanted in sides):
            return divisor
    return 1


def read_header(file: BinaryIO, file_bytes: int, size: tuple[int, int], mask: bool) -> Header:
    image = _open(file)
    pixels = image.width * image.height
    if _is_plain_jpeg(image) and not mask:
        # The image and its halved copies, at the scale that an image of much the same size might need.
        heap = 6 * pixels // max(_jpeg_divisor(image, max(size), max(size)) // 2, 1) ** 2
    else:
        # Pillow's copy, a converted one, and two on the way to NumPy. WebP adds two canvases and a frame.
        heap = pixels * (26 if image.format == "WEBP" else 7 if mask and image.mode in "1LP" else 14)
    # A progressive JPEG holds every coefficient until its last scan.
    heap += 8 * pixels * bool(image.info.get("progressive"))
    return Header(image.mode, heap + 2 * file_bytes)


def mask_type(headers: Sequence[Header]) -> tuple[int, np.dtype[Any]]:
    """The channels and type that hold the stored values of these files."""
    kinds = {header.pixels[:4] for header in headers}
    dtype = "f4" if "F" in kinds else "i4" if "I" in kinds else "u2" if "I;16" in kinds else "u1"
    return 3 if kinds and kinds <= {"RGB", "RGBA"} else 1, np.dtype(dtype)


def decode_into(file: BinaryIO, out: AnyArray, mask: bool) -> None:
    """Fill `out`, of shape (height, width, channels). A bad file raises whatever its decoder raises."""
    image = _open(file)
    if image.format == "TIFF":
        # Pillow turns a TIFF upright as it loads it, and then drops the tag.
        image.load()
    turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    # Turning after the resize moves fewer pixels.
    target = out if turn is None else np.empty((out.swapaxes(0, 1) if turn[0] else out).shape, out.dtype)
    if mask:
        _pick(_stored_values(image, out), target)
    else:
        pixels = _jpeg_pixels(image, file, target) if _is_plain_jpeg(image) else None
        _resize(_pillow_pixels(image, target) if pixels is None else pixels, target)
    if turn is not None:
        out[...] = (target.swapaxes(0, 1) if turn[0] else target)[:: turn[1], :: turn[2]]


def _jpeg_pixels(image: Any, file: BinaryIO, target: AnyArray) -> AnyArray | None:
    """None where the file is unusual, and so for Pillow to judge."""
    height, width, channels = target.shape
    divisor = _jpeg_divisor(image, height, width)
    file.seek(0)
    try:
        pixels: AnyArray = _turbo().decode_jpeg(
            file.read(),
            "RGB" if channels == 3 else "GRAY",
            min_height=-(-image.height // divisor),
            min_width=-(-image.width // divisor),
            # Colour is stored at half size, and smoothing it is wasted where the resize shrinks it again.
            fastupsample=image.height >= 1.5 * height and image.width >= 1.5 * width,
        )
    except ValueError as error:
        if _DAMAGED.search(str(error)):
            raise
        return None
    return pixels


def _pillow_pixels(image: Any, target: AnyArray) -> AnyArray:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which makes most such images white.
        image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError('its signed or 32-bit pixels have no set range, so only mode="mask" reads them')
    wanted = "RGB" if target.shape[2] == 3 else "L"
    return np.asarray(image if image.mode == wanted else image.convert(wanted))


def _resize(pixels: AnyArray, out: AnyArray) -> None:
    """Average pixels until one bilinear step is left. Exact halving is ten times as fast as INTER_AREA."""
    cv2, (height, width) = _opencv(), out.shape[:2]
    while True:
        rows, columns = pixels.shape[:2]
        tall, wide = rows > MAX_BILINEAR * height, columns > MAX_BILINEAR * width
        if not (tall or wide):
            break
        if (tall and rows % 2) or (wide and columns % 2):
            smaller = min(columns, width), min(rows, height)
            pixels = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)
        else:
            pixels = cv2.resize(pixels, (columns >> wide, rows >> tall))
    cv2.resize(pixels, (width, height), out)


def _stored_values(image: Any, out: AnyArray) -> AnyArray:
    values: AnyArray = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        values = values.view(np.uint8) != 0
    if image.mode in ("LA", "PA", "RGBA"):
        values = values[..., :-1]
    if values.shape[2] > out.shape[2]:
        if (values != values[..., :1]).any():
            raise ValueError(f"it is in {image.mode} colour, but other masks have {out.shape[2]} channel(s)")
        values = values[..., :1]
    if not np.can_cast(values.dtype, out.dtype) and (values.astype(out.dtype) != values).any():
        raise ValueError(f"its values reach {values.max()}, but other masks are {out.dtype}")
    return values


def _pick(values: AnyArray, out: AnyArray) -> None:
    """Take the stored pixel under the centre of each pixel of `out`."""
    for axis in (0, 1):
        count = out.shape[axis]
        values = values.take((2 * np.arange(count) + 1) * values.shape[axis] // (2 * count), axis)
    out[...] = values
