"""Which files are images, by their names or else their first bytes."""

import os
import re
from contextlib import suppress

from shmfeed.errors import DataError
from shmfeed.formats.images.headers import identify


def _extensions(names: str) -> frozenset[str]:
    return frozenset("." + name for name in names.split())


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


def extension(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def stem(name: str) -> str:
    return name.rpartition(".")[0] if extension(name) in READABLE else name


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
    base = os.path.splitext(path)[0]
    return any(os.path.exists(base + ending) or os.path.exists(base + ending.upper()) for ending in _COMMON)


def _opens(path: str) -> bool:
    """Whether Pillow knows its header. Any other failure is reported when it is read."""
    with suppress(Exception), open(path, "rb") as file:
        try:
            identify(file)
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
