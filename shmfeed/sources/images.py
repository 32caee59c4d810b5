"""`images`: a folder or list of image files, as rows of one size."""

import copy
import io
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats.array import AnyArray, Array, Indices, InMemory
from shmfeed.formats.images import decoding as image_decoding
from shmfeed.formats.images import headers as image_formats
from shmfeed.formats.images import masks as image_masks
from shmfeed.formats.images.decoding import Header
from shmfeed.formats.images.headers import MAX_PIXELS
from shmfeed.sources import image_listing
from shmfeed.sources.column import Column
from shmfeed.sources.image_listing import ImageFiles
from shmfeed.sources.rows import Rows
from shmfeed.storage.paths import Listing, Paths, expand

MODES = ("rgb", "grey", "mask")
# Opening every file would take minutes, so this many of the largest, and as many others, stand for all.
SAMPLED = 32
# A file is read whole before it is decoded.
MAX_FILE_BYTES = 1 << 30


def images(
    folder_or_paths: Paths,
    *,
    size: tuple[int, int],
    classes: Iterable[str] | Literal[False] | None = None,
    mode: Literal["rgb", "grey", "mask"] = "rgb",
) -> Rows:
    """Rows of `(image, label)`, or of images alone, stretched to `size=(height, width)`.

    A folder's classes are its subfolders in sorted order, or those that `classes` lists; False gives none.
    A glob or a list has labels only with `classes`. Images are uint8, with 3 channels or, for `mode="grey"`,
    with 1. `mode="mask"` gives the stored values, never blended.
    """
    if mode not in MODES:
        raise UsageError(f"mode must be one of {', '.join(map(repr, MODES))}, but is {mode!r:.40}.")
    size, chosen, listing = _check_size(size), _check_classes(classes), expand(folder_or_paths)
    given = None
    if isinstance(folder_or_paths, str | os.PathLike):
        given = os.path.abspath(os.path.expanduser(folder_or_paths))
    if given and os.path.isdir(given):
        found = image_listing.in_folder(given, chosen)
    else:
        if given and listing.paths != [given]:
            listing = _images_among(listing, given)
        found = image_listing.in_listing(listing, chosen)
    label = given or f"the listed images in {found.files.root}"
    # A list is in the user's own order, which is how files with unlike names are paired.
    pairing: dict[str, Any] = {"ambiguous": found.ambiguous, "names": found.files if given else None}
    pictures = Column.of([Images(found.files, label, size, mode)], **pairing)
    if found.classes is None:
        return Rows.of(pictures, kind="images")
    labels = Column.of([InMemory(found.labels, f"the labels of {label}")], **pairing)
    return Rows.of((pictures, labels), kind="images", classes=found.classes)


class Images(Array):
    decoded = True
    #: For masks, the images that they are paired with. Where there are several, any may be a mask's own.
    pictures: Sequence[ImageFiles] = ()

    def __init__(self, files: ImageFiles, label: str, size: tuple[int, int], mode: str) -> None:
        self.files, self.path, self.label, self.mask = files, files.root, label, mode == "mask"
        sampled = self._sampled_rows()
        headers = self._headers(sampled, size)
        channels, self.dtype = 3 if mode == "rgb" else 1, np.dtype(np.uint8)
        if self.mask:
            channels, self.dtype = image_masks.common_type([each.mask_type for each in headers if each.mask_type])
            self._refuse_drawn_in_alpha(sampled)
        self.rare_formats = any(header.format in image_formats.RARE_FORMATS for header in headers)
        self.shape = (len(files), *size, channels)
        largest = max((header.scratch_bytes for header in headers), default=0)
        self.scratch_bytes = image_decoding.LIBRARY_BYTES + largest + 2 * self.row_bytes

    def prepare(self) -> None:
        image_decoding.load_libraries(self.rare_formats)

    def paired_with(self, others: Sequence[Array]) -> Array:
        pictures = [other.files for other in others if isinstance(other, Images) and not other.mask]
        if not (self.mask and pictures) or self.pictures:
            return self
        paired = copy.copy(self)
        paired.pictures = pictures
        return paired

    def describe(self, row: int) -> str:
        return self.files.path(row)

    def row_paths(self, rows: Indices) -> list[str]:
        return [self.files.path(row) for row in rows.tolist()]

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        # Pillow warns of odd metadata and of sizes, none of which changes a pixel.
        with warnings.catch_warnings(action="ignore"):
            for row, target in zip(rows.tolist(), out, strict=True):
                data = self._read(row)
                try:
                    image_decoding.decode_into(data, target, self.mask)
                except MemoryError:
                    raise
                except UsageError as error:
                    raise UsageError(f"Cannot read the image {self.describe(row)}: {error}") from None
                except Exception as error:  # Decoders raise a dozen types for a damaged file.
                    raise self._unreadable(row, str(error) or type(error).__name__) from None
                paths = [files.path(row) for files in self.pictures]
                if paths and all(image_formats.lies_across(io.BytesIO(data), path) for path in paths):
                    raise UsageError(
                        f"{paths[0]} and its mask {self.describe(row)} lie across each other once "
                        "their EXIF rotations are applied. Store both the same way up, with the same tag or none."
                    )

    def _read(self, row: int) -> bytes:
        """All of it first, since a decoder would report a failing disk as a damaged file."""
        file = self.files.file(row)
        if not 0 < file.size <= MAX_FILE_BYTES:
            file.check_path()
            raise self._unreadable(row, "it is over the limit of 1 GiB" if file.size else "it is empty")
        return file.read_all()

    def _unreadable(self, row: int, cause: str) -> DataError:
        return DataError(
            f"Cannot read the image {self.describe(row)}: {cause.rstrip('.')}. "
            'Replace or remove it, or pass on_error="skip".'
        )

    def _sampled_rows(self) -> list[int]:
        sizes = np.asarray(self.files.sizes)
        spaced = np.linspace(0, len(sizes) - 1, SAMPLED).astype(np.int64)
        # The largest come first, as they are the least likely to be blank.
        return list(dict.fromkeys([*sizes.argsort(kind="stable")[-SAMPLED:][::-1].tolist(), *spaced.tolist()]))

    def _refuse_drawn_in_alpha(self, rows: list[int]) -> None:
        with warnings.catch_warnings(action="ignore"):
            path = image_masks.drawn_in_alpha(map(self.files.path, rows))
        if path:
            raise DataError(
                f"{path} and the masks with it are each of one colour, and drawn in the alpha channel, which is "
                "dropped. Save that channel as a grey image."
            )

    def _headers(self, rows: list[int], size: tuple[int, int]) -> list[Header]:
        headers = []
        image_formats.pillow()
        for row in rows:
            # A bad file is reported when it is read, where on_error applies.
            with (
                suppress(Exception),
                warnings.catch_warnings(action="ignore"),
                open(self.files.path(row), "rb") as file,
            ):
                headers.append(image_decoding.read_header(file, self.files.sizes[row], size, self.mask))
        return headers


def _images_among(matches: Listing, pattern: str) -> Listing:
    for wanted in (image_formats.is_image, image_formats.is_extra):
        if paths := list(filter(wanted, matches.paths)):
            return Listing(paths, matches.ambiguous)
    raise DataError(f"{pattern} matches no image files. Give their folder, or a pattern like photos/*.jpg.")


def _check_size(size: Any) -> tuple[int, int]:
    if not (
        isinstance(size, Sequence | np.ndarray)
        and len(size) == 2
        and all(isinstance(side, int | np.integer) and side > 0 for side in size)
        and int(size[0]) * int(size[1]) <= MAX_PIXELS
    ):
        raise UsageError(
            f"size must be (height, width), two positive whole numbers of at most {MAX_PIXELS:,} pixels "
            f"together, such as (224, 224), but is {size!r:.60}."
        )
    return int(size[0]), int(size[1])


def _check_classes(classes: Any) -> list[str] | Literal[False] | None:
    if classes is None or classes is False:
        return classes
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | set) else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of distinct folder names, or False for none, but is {classes!r:.80}.")
    return list(map(str, names))
