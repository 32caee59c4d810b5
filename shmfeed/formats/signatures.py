"""Which source reads a file, and what to do with one that was given to `table` and is no table."""

import os
import re
from contextlib import suppress
from typing import Literal

from shmfeed.errors import DataError
from shmfeed.formats.detect import UnknownFormatError, opened
from shmfeed.formats.images.names import READABLE, extension, starts_as_image
from shmfeed.formats.npy import Npz

_REWRITE = "Load it with {}, and save it with to_parquet()"
_UNPACK = "Unpack it, and give the CSV or Parquet files in it"
_TAR = rb".{257}ustar(\0| +\0)"

#: A pattern of the first bytes, what such a file is, and the remedy. The first that matches counts.
_SIGNATURES = (
    (
        rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0",
        "an Excel or OpenDocument workbook",
        "Save its sheet as CSV",
    ),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", "Unzip it, and give the CSV or Parquet files in it"),
    (_TAR, "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb"\x1f\x8b", "compressed with gzip", "Unpack it, or end its name with .gz"),
    (rb"BZh[1-9]1AY", "compressed with bzip2", "Unpack it, or end its name with .bz2"),
    (rb"\xfd7zXZ", "compressed with xz", "Unpack it, or end its name with .xz"),
    (rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18", "compressed with zstd or LZ4", "Unpack it first"),
    (rb"PAR1\x15", "a compressed Parquet file", "Unpack it first"),
    (rb"ARROW1\0|FEA1.{0,64}\0", "an Arrow (Feather) file", _REWRITE.format("pandas.read_feather")),
    (rb"\xff{4}", "an Arrow stream", "Load it with pyarrow.ipc.open_stream, and save it as Parquet"),
    (rb"ORC[\0-\x08\n\x11].*\0|Obj\x01", "an ORC or Avro file", "Convert it to Parquet"),
    (rb"\x80[\x02-\x05]", "a Python pickle", _REWRITE.format("pandas.read_pickle, if you trust it")),
    (rb"SQLite format 3\0", "an SQLite database", _REWRITE.format("pandas.read_sql")),
    (rb"%PDF-", "a PDF document", "Export its table as CSV"),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file itself with git lfs pull"),
)
#: A table could begin like these, so they do not count where the user or the first line shows a separator.
_TEXT_SIGNATURES = (
    (
        rb'\s*(\{\s*"[^\n]*\}|\[[^\n\]]*,[^\n]*\])\s*\n\s*[{\[]',
        "a JSON Lines file",
        _REWRITE.format("pandas.read_json(path, lines=True)"),
    ),
    (
        rb'\s*(\{\s*"[^"]*"\s*:|\[\s*[{\["]|\[\s*\n|\[[-0-9.eE\s]+,)',
        "a JSON or JSON Lines file",
        _REWRITE.format("pandas.read_json"),
    ),
    (rb"(?i:\s*<(\?xml|!doctype|html|table[ >]))", "an XML or HTML file", "Export its table as CSV"),
)
# A separator that JSON has in no such place: a tab after a value, or a semicolon or bar after a list.
_SEPARATED = rb'[^\n]*[^\s:,{\[] *\t *\S|[^"\n]*[\]}][;|]'
# A zero byte at the start or among control characters, in what does not begin as UTF-16 or UTF-32 does.
_BINARY = rb"(?!\xff\xfe|\xfe\xff|\0{0,3}([\t-~]\0{1,3}){3})([^\n]{0,64}\0|(?=.*\0)([^\1-\10]*[\1-\10]){8})"

#: How much of a file `refuse_other_formats` wants.
HEAD_BYTES = 1 << 16


def reader_of(path: str) -> Literal["images", "arrays", "table"]:
    """Text has no signature, so whatever is left is for `table` to read or refuse."""
    if os.path.isdir(path) or extension(path) in READABLE:
        return "images"
    return "arrays" if _array_format(path) else "table"


def _array_format(path: str) -> str | None:
    with suppress(UnknownFormatError), opened(path) as container:
        # Any zip archive opens as an .npz file, a workbook too.
        if not isinstance(container, Npz) or container.names():
            return container.kind
    return None


def refuse_other_formats(head: bytes, path: str, sep: str | None, encoding: str) -> None:
    """`head` is the start of the file's content, after any decompression."""
    if found := _for_another_source(head, path) or _foreign(head, sep, encoding):
        what, remedy = found
        raise DataError(f"{path} is {what}, but table reads CSV, TSV and Parquet. {remedy}.")


def _for_another_source(head: bytes, path: str) -> tuple[str, str] | None:
    # A row of text can begin as an image does, and the first member of a tar archive can pass for the whole.
    if b"\0" not in head or re.match(_TAR, head, re.DOTALL):
        return None
    if starts_as_image(head):
        return "an image", "Read it with shmfeed.images"
    # Any bytes may begin as a MATLAB v4 file does, which has no signature.
    with suppress(DataError):
        if kind := _array_format(path):
            pandas = ". If pandas wrote it, load it with pandas.read_hdf, and save it with to_parquet()"
            return f"an array file ({kind})", "Read it with shmfeed.arrays" + (pandas if kind == "HDF5" else "")
    return None


def _foreign(head: bytes, sep: str | None, encoding: str) -> tuple[str, str] | None:
    signatures = [*_SIGNATURES, *(() if sep or re.match(_SEPARATED, head) else _TEXT_SIGNATURES)]
    if not encoding.startswith(("utf-16", "utf-32")):
        signatures.append((_BINARY, "binary data", "Convert it to one of those, or read it with shmfeed.files"))
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next(((what, remedy) for pattern, what, remedy in signatures if re.match(pattern, head, re.DOTALL)), None)
