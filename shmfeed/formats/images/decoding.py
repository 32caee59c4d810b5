"""One image file to one row. Pillow reads headers and most formats, simplejpeg JPEG; OpenCV resizes."""

import io
import re
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shmfeed.errors import UsageError, import_extra
from shmfeed.formats.array import AnyArray
from shmfeed.formats.images import masks as image_masks
from shmfeed.formats.images.headers import (
    BITS,
    ORIENTATION,
    READABLE,
    SAMPLE_FORMAT,
    mended,
    open_image,
    opencv,
    pillow,
)
from shmfeed.formats.images.masks import MaskType

EXTENSIONS = tuple(sorted(READABLE))
# Bilinear sampling skips pixels once it shrinks by more than 2. A little more keeps 500 to 224 in one step.
MAX_BILINEAR = 2.3
# Pages of the libraries' state that a forked worker writes to.
LIBRARY_BYTES = 2 << 20
# Builds of libjpeg differ by a level or two. A wrong colour space or scale differs by dozens.
MAX_MEAN_DIFFERENCE = 8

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
# Heap for each pixel: Pillow's copy, a converted one, and two on the way to NumPy. These decoders add their own.
_PIXEL_BYTES = {"WEBP": 26, "AVIF": 32, "JPEG2000": 40}
#: The layouts of JPEG that this process has compared with Pillow.
_compared: set[tuple[Any, ...]] = set()


class Header(NamedTuple):
    #: The most heap that decoding it takes.
    scratch_bytes: int
    format: str
    mask_type: MaskType | None = None


@cache
def _turbo() -> Any:
    return import_extra("simplejpeg", "images", "shmfeed.images")


def load_libraries(rare_formats: bool) -> None:
    pillow(), opencv(), _turbo()
    if rare_formats:
        pillow().init()


def _is_jpeg(image: Any) -> bool:
    return image.format in ("JPEG", "MPO")


def _is_plain_jpeg(image: Any) -> bool:
    return _is_jpeg(image) and image.mode in ("RGB", "L")


def _jpeg_divisor(image: Any, height: int, width: int) -> int:
    """How much libjpeg may shrink it without going below a size. Its other scales are slower than none."""
    for divisor in (8, 4, 2):
        # It pads each side to a multiple of the divisor, which must move no pixel by more than half.
        sides = (image.height, height), (image.width, width)
        if all(side >= divisor * wanted and side >= 2 * wanted * (-side % divisor) for side, wanted in sides):
            return divisor
    return 1


def read_header(file: BinaryIO, file_bytes: int, size: tuple[int, int], mask: bool) -> Header:
    stored = image_masks.open_mask(file) if mask else None
    if isinstance(stored, image_masks.WideTiff):
        # OpenCV's strips and its result, and that in our order of channels, with alpha.
        heap = 3 * stored.pixels * (stored.channels + 1) * stored.bits // 8
        return Header(heap + 2 * file_bytes, "TIFF", stored.type())
    image = stored.image if stored else open_image(file)
    pixels = image.width * image.height
    if _is_plain_jpeg(image) and not mask:
        # The image and its halved copies, at the scale that an image of much the same size might need.
        heap = 6 * pixels // max(_jpeg_divisor(image, max(size), max(size)) // 2, 1) ** 2
    else:
        heap = pixels * _PIXEL_BYTES.get(image.format, 7 if mask and image.mode in "1LP" else 14)
        heap *= 2 if stored and stored.cut_down else 1
    # A progressive JPEG holds every coefficient until its last scan.
    heap += 8 * pixels * bool(image.info.get("progressive"))
    return Header(heap + 2 * file_bytes, image.format, stored.type() if stored else None)


def decode_into(data: bytes, out: AnyArray, mask: bool) -> None:
    """Fill `out`, of shape (height, width, channels). A bad file raises whatever its decoder raises."""
    file = io.BytesIO(data)
    if mask:
        stored = image_masks.open_mask(file)
        if isinstance(stored, image_masks.Mask) and _is_jpeg(stored.image):
            _refuse_lost_pixels(data)
        values, orientation = stored.read()
        values = values[..., : stored.channels]
    else:
        image = mended(open_image(file), file)
        if image.format == "TIFF":
            # Pillow turns a TIFF upright as it loads it, and then drops the tag.
            image.load()
        orientation = image.getexif().get(ORIENTATION)
    turn = _TURNS.get(orientation or 1)
    # Turning after the resize moves fewer pixels.
    target = out if turn is None else np.empty((out.swapaxes(0, 1) if turn[0] else out).shape, out.dtype)
    if mask:
        image_masks.pick_into(values, stored.palette, target)
    else:
        pixels = _jpeg_pixels(image, data, target) if _is_jpeg(image) else None
        _resize(_pillow_pixels(image, target) if pixels is None else pixels, target)
    if turn is not None:
        out[...] = (target.swapaxes(0, 1) if turn[0] else target)[:: turn[1], :: turn[2]]


def _jpeg_pixels(image: Any, data: bytes, target: AnyArray) -> AnyArray | None:
    """None where the file is unusual, and so for Pillow to judge."""
    if not _is_plain_jpeg(image):
        _refuse_lost_pixels(data)
        return None
    height, width, channels = target.shape
    divisor = _jpeg_divisor(image, height, width)
    colours = "RGB" if channels == 3 else "GRAY"
    pixels = _turbo_pixels(
        data,
        colours,
        min_height=-(-image.height // divisor),
        min_width=-(-image.width // divisor),
        # Colour is stored at half size, and smoothing it is wasted where the resize shrinks it again.
        fastupsample=image.height >= 1.5 * height and image.width >= 1.5 * width,
    )
    if pixels is not None:
        _compare_with_pillow(image, data)
    return pixels


def _turbo_pixels(data: bytes, colours: str, **options: Any) -> AnyArray | None:
    try:
        pixels: AnyArray = _turbo().decode_jpeg(data, colours, **options)
    except ValueError as error:
        if _DAMAGED.search(str(error)):
            raise
        return None
    return pixels


def _refuse_lost_pixels(data: bytes) -> None:
    """For a JPEG that Pillow will read. The smallest scale is the quickest, and finds them all."""
    _turbo_pixels(data, "RGB", min_height=1, min_width=1)


def _compare_with_pillow(image: Any, data: bytes) -> None:
    """Once for each layout, decode at an eighth of the size with both libraries."""
    info = image.info
    # `layer` has each channel's name and sampling. The names and these two markers settle the colour space.
    layout = (*(each[:3] for each in image.layer), "jfif" in info, info.get("adobe_transform"), "progressive" in info)
    # On a smaller image, the two would choose different scales.
    if layout in _compared or min(image.size) < 64:
        return
    image.draft(image.mode, (image.width // 8, image.height // 8))
    ours = _turbo_pixels(data, "RGB", min_height=image.height, min_width=image.width)
    theirs = np.asarray(image.convert("RGB"), np.int16)
    if ours is None or ours.shape != theirs.shape or np.abs(theirs - ours).mean() > MAX_MEAN_DIFFERENCE:
        # Not a DataError, since skipping would lose every file of this layout.
        raise UsageError("simplejpeg and Pillow decode it differently. Upgrade both, or save such files again.")
    _compared.add(layout)


def _pillow_pixels(image: Any, target: AnyArray) -> AnyArray:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which makes most such images white.
        bits = image.tag_v2[BITS][0] if image.format == "TIFF" else 16
        image = pillow().fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    elif image.mode in ("I", "F") or (image.format == "TIFF" and image.tag_v2.get(SAMPLE_FORMAT) == (2,)):
        raise ValueError('its signed or 32-bit pixels have no set range, so only mode="mask" reads them')
    wanted = "RGB" if target.shape[2] == 3 else "L"
    return np.asarray(image if image.mode == wanted else image.convert(wanted))


def _resize(pixels: AnyArray, out: AnyArray) -> None:
    """Average pixels until one bilinear step is left. Exact halving is ten times as fast as INTER_AREA."""
    cv2, (height, width) = opencv(), out.shape[:2]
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
