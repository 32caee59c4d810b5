"""One picture to one row. Pillow reads headers and most formats, simplejpeg JPEG; OpenCV resizes."""

import re
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from shmfeed.errors import UsageError, import_extra
from shmfeed.formats.array import AnyArray
from shmfeed.formats.images import headers
from shmfeed.formats.images.headers import BITS, ORIENTATION, SAMPLE_FORMAT, bytes_at, opencv, pillow
from shmfeed.formats.images.orientation import Stance, fill_upright

# Bilinear sampling skips pixels once it shrinks by more than 2. A little more keeps 500 to 224 in one step.
MAX_BILINEAR = 2.3
# Pages of the libraries' state that a forked worker writes to.
LIBRARY_BYTES = 2 << 20
# Builds of libjpeg differ by a level or two. A wrong colour space or scale differs by dozens.
MAX_MEAN_DIFFERENCE = 8
JPEG_FORMATS = ("JPEG", "MPO")
# libjpeg's words for lost pixels, which Pillow would fill in without a sign.
_DAMAGED = re.compile("premature end of data|bad Huffman|bad arithmetic|instead of RST")
# A pixel usually takes Pillow's copy, a converted one, and two on the way to NumPy. These decoders add their own.
_PIXEL_BYTES = {"WEBP": 26, "AVIF": 32, "JPEG2000": 40}
#: The layouts of JPEG that this process has compared with Pillow.
_compared: set[tuple[Any, ...]] = set()


@cache
def _turbo() -> Any:
    return import_extra("simplejpeg", "images", "shmfeed.images")


def load_libraries(rare_formats: bool) -> None:
    pillow(), opencv(), _turbo()
    if rare_formats:
        pillow().init()


class Picture:
    """A file whose header has been read. A bad file raises whatever its decoder raises."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.image = file, headers.open_image(file)
        self.format, self.stance = self.image.format, Stance.of(self.image)

    def heap_bytes(self, size: tuple[int, int]) -> int:
        """The most that decoding it takes."""
        if not _is_plain_jpeg(self.image):
            return heap_bytes(self.image)
        # The image and its halved copies, at the scale that an image of much the same size might need.
        scale = max(_jpeg_divisor(self.image, max(size), max(size)) // 2, 1)
        return heap_bytes(self.image, 6 / scale**2)

    def read_into(self, out: AnyArray) -> None:
        """Fill `out`, of shape (height, width, channels)."""
        self.image = headers.mended(self.image, self.file)
        if self.format == "TIFF":
            # Pillow turns a TIFF upright as it loads it, and then drops the tag.
            self.image.load()
        fill_upright(out, self.image.getexif().get(ORIENTATION), self._fill)

    def _fill(self, out: AnyArray) -> None:
        pixels = _jpeg_pixels(self.image, bytes_at(self.file, 0, -1), out) if self.format in JPEG_FORMATS else None
        _resize(_pillow_pixels(self.image, out) if pixels is None else pixels, out)


def heap_bytes(image: Any, pixel_bytes: float = 14) -> int:
    # A progressive JPEG holds every coefficient until its last scan.
    coefficients = 8 if image.info.get("progressive") else 0
    return int(image.width * image.height * (_PIXEL_BYTES.get(image.format, pixel_bytes) + coefficients))


def _is_plain_jpeg(image: Any) -> bool:
    return image.format in JPEG_FORMATS and image.mode in ("RGB", "L")


def _jpeg_divisor(image: Any, height: int, width: int) -> int:
    """How much libjpeg may shrink it without going below a size. Its other scales are slower than none."""
    for divisor in (8, 4, 2):
        # It pads each side to a multiple of the divisor, which must move no pixel by more than half.
        sides = (image.height, height), (image.width, width)
        if all(side >= divisor * wanted and side >= 2 * wanted * (-side % divisor) for side, wanted in sides):
            return divisor
    return 1


def _jpeg_pixels(image: Any, data: bytes, target: AnyArray) -> AnyArray | None:
    """None where the file is unusual, and so for Pillow to judge."""
    if not _is_plain_jpeg(image):
        refuse_lost_pixels(data)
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


def refuse_lost_pixels(data: bytes) -> None:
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
            pixels = cv2.resize(pixels, (columns // 2 if wide else columns, rows // 2 if tall else rows))
    cv2.resize(pixels, (width, height), out)
