"""Opens an image file with Pillow, and mends the headers that it would misread."""

from functools import cache
from typing import Any, BinaryIO

import numpy as np

from shmfeed.errors import import_extra
from shmfeed.formats.array import AnyArray

# Pillow knows more, and hands some of them to outside programs.
COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# Pillow does not tell how these store their values, so they are not read as masks.
PICTURE_FORMATS = ("DDS", "BLP", "ICNS", "CUR", "ICO", "XPM", "IM")
# Their plugins are slow to import. TGA has no signature, so it comes last.
RARE_FORMATS = ("AVIF", "JPEG2000", "QOI", "PCX", "SGI", "SUN", "PSD", "DIB", "XBM", "MSP", *PICTURE_FORMATS, "TGA")
# Below Pillow's own limit, so that there is one limit and one message.
MAX_PIXELS = 150_000_000

# TIFF tags.
SUBFILE_TYPE, WIDTH, HEIGHT, BITS, PHOTOMETRIC, ORIENTATION = 254, 256, 257, 258, 262, 274
SAMPLES, PLANAR, SAMPLE_FORMAT = 277, 284, 339
# libtiff hands over numbers in this machine's byte order, and Pillow would swap these a second time.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class UnknownTiffError(ValueError):
    """Pillow makes nothing of a TIFF's header."""


@cache
def pillow() -> Any:
    for plugin in ("Jpeg", "Png", "WebP", "Bmp", "Tiff", "Gif", "Ppm"):
        import_extra(f"PIL.{plugin}ImagePlugin", "images", "shmfeed.images")
    return import_extra("PIL.Image", "images", "shmfeed.images")


@cache
def opencv() -> Any:
    cv2 = import_extra("cv2", "images", "shmfeed.images")
    cv2.setNumThreads(1)
    return cv2


def open_image(file: BinaryIO) -> Any:
    """Read the header alone."""
    try:
        image = identify(file)
    except pillow().DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MAX_PIXELS:,} pixels") from None
    check_size(image.width, image.height)
    if image.format == "TIFF":
        _check_tiff(image, tiff_tags(file))
    return image


def identify(file: BinaryIO) -> Any:
    try:
        return pillow().open(file, formats=COMMON_FORMATS)
    except pillow().UnidentifiedImageError:
        pillow().init()
    formats = [name for name in RARE_FORMATS if name in pillow().OPEN]
    try:
        return pillow().open(file, formats=formats)
    except pillow().UnidentifiedImageError:
        if bytes_at(file, 0, 4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            raise UnknownTiffError('it is damaged, or has a type of pixel that at most mode="mask" reads') from None
        raise ValueError(f"it has no sound header of {', '.join(COMMON_FORMATS)} or a rarer format") from None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its header claims {width, height}, more than the limit of {MAX_PIXELS:,} pixels")


def bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def tiff_tags(file: BinaryIO) -> Any:
    """The tags of a TIFF's one image. Further pages may only be its thumbnails or its transparency."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    header = bytes_at(file, 0, 16)
    header = header if b"+" in header[2:4] else header[:8]  # BigTIFF's is longer.
    first, second = ImageFileDirectory_v2(header), ImageFileDirectory_v2(header)
    file.seek(first.next)
    first.load(file)
    if first.next and first.next != first.offset:
        file.seek(first.next)
        second.load(file)
        smaller = second.get(WIDTH, 0) < first[WIDTH] and second.get(HEIGHT, 0) < first[HEIGHT]
        if second and not smaller and not second.get(SUBFILE_TYPE, 0) & 0b101:
            raise ValueError("it has several pages, and a row is one image. Save each page to a file of its own")
    return first


def _check_tiff(image: Any, tags: Any) -> None:
    """Pillow unpacks each uncompressed plane as plain bytes, whatever it holds."""
    plain = tags.get(BITS, (1,))[0] in (1, 8) and tags.get(PHOTOMETRIC) != 0
    if tags.get(PLANAR) == 2 and not plain and image.tile[0][0] == "raw":
        if tags.get(SAMPLES, 1) > 1:
            raise ValueError("Pillow misreads its separate planes. Save it with interleaved channels")
        # One plane is laid out as interleaved pixels are.
        image.tag_v2[PLANAR] = 1
        image._setup()


def mended(image: Any, file: BinaryIO) -> Any:
    """The image, ready to be loaded, where Pillow alone would give other pixels than the file's."""
    if image.format == "TIFF" and image.tile[0][0] == "libtiff":
        unpack_as(image, _NATIVE_ORDER.get(raw_mode(image), raw_mode(image)))
    if image.format == "BMP" and image.mode in ("1", "L"):
        # It takes the depth from a grey palette's length, so a black and white one of 8 bits comes out as noise.
        bits = bytes_at(file, 24 if bytes_at(file, 14, 1) == b"\x0c" else 28, 1)[0]
        if bits != (1 if image.mode == "1" else 8):
            grey = np.atleast_3d(read_with_opencv(file))[..., 0]
            return pillow().fromarray(grey != 0 if image.mode == "1" else grey)
    return image


def raw_mode(image: Any) -> str:
    """Pillow's name for how the file packs its pixels. It is gone once they are loaded."""
    arguments = image.tile[0][3] if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def unpack_as(image: Any, mode: str) -> None:
    image.tile = [tile._replace(args=(mode, *tile.args[1:])) for tile in image.tile]


def read_with_opencv(file: BinaryIO) -> AnyArray:
    """The pixels at their own depth, with colours in the order BGR."""
    pixels: AnyArray | None = opencv().imdecode(np.frombuffer(bytes_at(file, 0, -1), "u1"), opencv().IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is truncated or damaged, or neither Pillow nor OpenCV reads its type of pixel")
    return pixels
