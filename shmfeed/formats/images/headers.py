"""Which files are images, and opening one with Pillow."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from shmfeed.errors import DataError, import_extra
from shmfeed.formats.array import AnyArray


def _extensions(names: str) -> frozenset[str]:
    return frozenset("." + name for name in names.split())


# Pillow knows more, and hands some of them to outside programs.
COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# Pillow does not tell how these store their values, so they are not read as masks.
PICTURE_FORMATS = ("DDS", "BLP", "ICNS", "CUR", "ICO", "XPM", "IM")
# Their plugins are slow to import. TGA has no signature, so it comes last.
RARE_FORMATS = ("AVIF", "JPEG2000", "QOI", "PCX", "SGI", "SUN", "PSD", "DIB", "XBM", "MSP", *PICTURE_FORMATS, "TGA")
_COMMON = _extensions("jpg jpeg jfif png webp bmp tif tiff gif pgm ppm")
READABLE = _COMMON | _extensions(
    "jpe jif pjpeg mpo apng dib pbm pnm pfm avif jp2 j2k j2c jpc jpf jpx qoi pcx sgi ras sr psd xbm msp dds blp "
    "icns cur ico xpm im tga icb vda vst"
)
# Many cameras' raw files look like a TIFF, of which Pillow would read the thumbnail.
UNREADABLE = _extensions(
    "heic heif hif jxl jxr exr pam xcf psb dcx dcm dicom fits svs ndpi dng cr2 cr3 crw nef nrw arw orf rw2 raf pef srw"
)
# Icons, cursors and depth maps lie beside photos, so they are read only where there is nothing else.
EXTRAS = _extensions("ico icns cur xbm xpm pfm")
# Other programs use these for files that are no images.
_SHARED = _extensions("sr ras im msp dds blp icb vda vst")
# These are never opened: what usually lies beside images, and then backups, thumbnails and overviews of them.
CLUTTER = _extensions(
    "txt json jsonl xml csv tsv yaml yml md html pdf ini db log py ipynb npy npz pt pkl mat h5 pts xmp zip gz tar "
    "svg eps wmf emf bak backup orig old tmp part crdownload thm ovr msk"
)
# How a file with any other name is known for an image.
_READABLE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II[*+]\0|MM\0[*+]|P[1-6]\s+(#|\d+\s+\d+\s)|"
    rb"....ftypavi[fs]|\0\0\0\x0cjP  |\xff\x4f\xff\x51|qoif|8BPS\0\x01|DDS \x7c|\x01\xda[\0\x01][\x01\x02]",
    re.DOTALL,
)
_UNREADABLE_START = re.compile(
    rb"....ftyp(hei[cx]|mif1|crx )|\0\0\0\x0cJXL |v/1\x01|#\?(RADIANCE|RGBE)|.{128}DICM", re.DOTALL
)
# Below Pillow's own limit, so that there is one limit and one message.
MAX_PIXELS = 150_000_000

# TIFF tags.
SUBFILE_TYPE, WIDTH, HEIGHT, BITS, PHOTOMETRIC, ORIENTATION = 254, 256, 257, 258, 262, 274
SAMPLES, PLANAR, SAMPLE_FORMAT = 277, 284, 339
# libtiff hands over numbers in this machine's byte order, and Pillow would swap these a second time.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class UnknownTiffError(ValueError):
    """Pillow makes nothing of a TIFF's header."""


def extension(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def is_image(path: str) -> bool:
    """Whether a file is an image. For one that we cannot read, it raises DataError."""
    ending = extension(path)
    if ending in _COMMON:
        return True
    if ending in EXTRAS or ending in CLUTTER or _is_backup(path):
        return False
    if (ending in UNREADABLE or ending == ".psd") and _was_exported(path):
        return False
    if ending in READABLE:
        return ending not in _SHARED or (os.path.isfile(path) and _opens(path))
    start = b"" if ending in UNREADABLE else _start_of(path)
    if ending in UNREADABLE or _UNREADABLE_START.match(start):
        raise DataError(
            f"{path} is an image in a format that shmfeed cannot read. Convert it to JPEG, PNG or TIFF, "
            "or choose the other files with a glob, such as FOLDER/**/*.jpg."
        )
    return starts_as_image(start)


def starts_as_image(head: bytes) -> bool:
    return bool(_READABLE_START.match(head))


def is_extra(path: str) -> bool:
    return extension(path) in EXTRAS


def _is_backup(path: str) -> bool:
    """Whether its name is that of an image beside it, and then a suffix, as in 0.jpg.1."""
    endings = re.finditer(r"\.[^\W_]+(?=[^/]+$)", path)
    copies = (ending[0].lower() in READABLE and os.path.exists(path[: ending.end()]) for ending in endings)
    return path.endswith(("~", "_original")) or any(copies)


def _was_exported(path: str) -> bool:
    """Whether a picture of the same name lies beside it, as a camera's JPEG does beside its raw file."""
    stem = os.path.splitext(path)[0]
    return any(os.path.exists(stem + ending) or os.path.exists(stem + ending.upper()) for ending in _COMMON)


def _opens(path: str) -> bool:
    """Whether Pillow knows its header. Any other failure is reported when it is read."""
    with suppress(Exception), open(path, "rb") as file:
        try:
            _identify(file)
        except ValueError:
            return False
    return True


def _start_of(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(132)
    except OSError as error:
        if _is_stray(path):
            return b""
        # A broken link may stand for a whole class on a disk that is not mounted, whose loss would shift the labels.
        raise DataError(f"Cannot tell whether {path} is an image: {error.strerror}. Mend or remove it.") from None


def _is_stray(path: str) -> bool:
    """Whether what cannot be opened is named as another kind of file, or is only a second name for a neighbour."""
    named = re.search(r"(\.[a-z]{2,4}|/latest)$", path)
    return bool(named) or (os.path.islink(path) and "/" not in os.readlink(path).rstrip("/"))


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
        image = _identify(file)
    except pillow().DecompressionBombError:
        raise ValueError(f"its header claims more than the limit of {MAX_PIXELS:,} pixels") from None
    check_size(image.width, image.height)
    if image.format == "TIFF":
        _check_tiff(image, tiff_tags(file))
    return image


def _identify(file: BinaryIO) -> Any:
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


def lies_across(mask_file: BinaryIO, picture_path: str) -> bool:
    """Whether an EXIF tag gives a picture or its mask a quarter turn that leaves one wide and the other tall."""
    try:
        with open(picture_path, "rb") as file:
            picture_turned, picture_width = _stance(open_image(file))
        mask_turned, mask_width = _stance(open_image(mask_file))
    except Exception:
        # A bad picture is reported where it is read.
        return False
    return (picture_turned or mask_turned) and picture_width * mask_width < 0


def _stance(image: Any) -> tuple[bool, int]:
    """Whether it gets a quarter turn, and by how much it is then wider than tall."""
    # Pillow would decode a whole PNG to look for a tag.
    tagged = "exif" in image.info or image.format == "TIFF"
    turned = tagged and image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
    # It gives a TIFF's size as it is after the turn.
    return turned, (image.width - image.height) * (-1 if turned and image.format != "TIFF" else 1)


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
