"""`images`: a folder or list of image files, as rows of one size."""

import copy
import io
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats.array import AnyArray, Array, Indices, InMemory
from shmfeed.formats.images import decoding, headers, masks
from shmfeed.formats.images.headers import MAX_PIXELS
from shmfeed.formats.images.orientation import Stance
from shmfeed.sources import image_listing
from shmfeed.sources.column import Column
from shmfeed.sources.image_listing import ImageFiles
from shmfeed.sources.rows import Rows
from shmfeed.storage.paths import Paths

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
    size, found = _check_size(size), image_listing.find(folder_or_paths, _check_classes(classes))
    label = found.pattern or f"the listed images in {found.files.root}"
    # A list is in the user's own order, which is how files with unlike names are paired.
    pairing: dict[str, Any] = {"ambiguous": found.ambiguous, "names": found.files if found.pattern else None}
    pictures = Column.of([Images(found.files, label, size, mode)], **pairing)
    if found.classes is None:
        return Rows.of(pictures, kind="images")
    labels = Column.of([InMemory(found.labels, f"the labels of {label}")], **pairing)
    return Rows.of((pictures, labels), kind="images", classes=found.classes)


class Images(Array):
    """A file for each row, read as a picture or as a mask."""

    decoded = True
    #: For masks, the pictures that they are paired with. Where there are several, any may be a mask's own.
    pictures: Sequence["Images"] = ()

    def __init__(self, files: ImageFiles, label: str, size: tuple[int, int], mode: str) -> None:
        self.files, self.path, self.label, self.mask = files, files.root, label, mode == "mask"
        self.table_bytes = files.nbytes
        self.open = masks.open_mask if self.mask else decoding.Picture
        sampled, heap_bytes, types, self.rare_formats = self._sampled_rows(), 0, [], False
        headers.pillow()
        for row in sampled:
            # A bad file is reported when it is read, where on_error applies.
            with suppress(Exception), _quietly(), open(files.path(row), "rb") as file:
                image = self.open(file)
                heap_bytes = max(heap_bytes, image.heap_bytes(size) + 2 * files.sizes[row])
                self.rare_formats |= image.format in headers.RARE_FORMATS
                if isinstance(image, masks.Mask):
                    types.append(image.type())
        channels, self.dtype = 3 if mode == "rgb" else 1, np.dtype(np.uint8)
        if self.mask:
            channels, self.dtype = masks.common_type(types)
            with _quietly():
                masks.refuse_drawn_in_alpha(map(files.path, sampled))
        self.shape = (len(files), *size, channels)
        self.scratch_bytes = decoding.LIBRARY_BYTES + heap_bytes + 2 * self.row_bytes

    def _sampled_rows(self) -> list[int]:
        sizes = np.asarray(self.files.sizes)
        spaced = np.linspace(0, len(sizes) - 1, SAMPLED).astype(np.int64)
        # The largest come first, as they are the least likely to be blank.
        return list(dict.fromkeys([*sizes.argsort(kind="stable")[-SAMPLED:][::-1].tolist(), *spaced.tolist()]))

    def prepare(self) -> None:
        decoding.load_libraries(self.rare_formats)

    def paired_with(self, others: Sequence[Array]) -> Array:
        pictures = [other for other in others if isinstance(other, Images) and not other.mask]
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
        self._last_read.clear()
        with _quietly():
            for row, target in zip(rows.tolist(), out, strict=True):
                stance = self._last_read[row] = self._decode(row, target)
                if self.pictures and all(stance.lies_across(pictures._stance(row)) for pictures in self.pictures):
                    raise UsageError(
                        f"{self.pictures[0].describe(row)} and its mask {self.describe(row)} lie across each other "
                        "once their EXIF rotations are applied. Store both the same way up, with the same tag or none."
                    )

    def _decode(self, row: int, out: AnyArray) -> Stance:
        file = self.files.file(row)
        if not 0 < file.size <= MAX_FILE_BYTES:
            file.check_path()
            raise self._unreadable(row, "it is over the limit of 1 GiB" if file.size else "it is empty")
        # All of it first, since a decoder would report a failing disk as a damaged file.
        data = io.BytesIO(file.read_all())
        try:
            image = self.open(data)
            image.read_into(out)
        except MemoryError:
            raise
        except UsageError as error:
            raise UsageError(f"Cannot read the image {self.describe(row)}: {error}") from None
        except Exception as error:  # Decoders raise a dozen types for a damaged file.
            raise self._unreadable(row, str(error) or type(error).__name__) from None
        return image.stance

    def _unreadable(self, row: int, cause: str) -> DataError:
        return DataError(
            f"Cannot read the image {self.describe(row)}: {cause.rstrip('.')}. "
            'Replace or remove it, or give the Pipeline on_error="skip".'
        )

    @cached_property
    def _last_read(self) -> dict[int, Stance]:
        """Masks are usually read just after their pictures, and opening those again would cost up to a third more."""
        return {}

    def _stance(self, row: int) -> Stance:
        if stance := self._last_read.get(row):
            return stance
        # A bad picture is reported where it is read.
        with suppress(Exception), open(self.files.path(row), "rb") as file:
            return self.open(file).stance
        return Stance(quarter_turned=False, wider_by=0)


def _quietly() -> AbstractContextManager[None]:
    """Pillow warns of odd metadata and of sizes, none of which changes a pixel."""
    return warnings.catch_warnings(action="ignore")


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


def _check_classes(classes: Any) -> image_listing.Classes:
    if classes is None or classes is False:
        return classes
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | set) else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of distinct folder names, or False for none, but is {classes!r:.80}.")
    return list(map(str, names))
