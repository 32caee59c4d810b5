"""The fast path for chunks in one file: found in a table, read by offset and inflated without the format's library."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise, product

import deflate
import numpy as np

from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, Indices, grouped
from shmfeed.formats.boxes import Box
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.tiled import Grid, Tiled
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import MAX_DEFLATE_RATIO

DEFLATE, SHUFFLE = 1, 2
#: The filters that are decoded here, in the order of writing.
PIPELINES = ((), (DEFLATE,), (SHUFFLE, DEFLATE))
#: One for each chunk. A size of 0 means that it was never written, and `skipped` has a bit for each filter.
ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("skipped", "u1")])


class Chunked(Tiled):
    """`table` has an ENTRY for each place in the stored grid of chunks. A large one is a function to call."""

    def __init__(
        self,
        grid: Grid,
        label: str,
        order: tuple[int, ...],
        *,
        filters: tuple[int, ...],
        fill: AnyArray,
        table: AnyArray | Callable[[], AnyArray],
    ) -> None:
        super().__init__(grid, label, order)
        self.file, self.filters, self.fill, self._table = grid.files[0], filters, fill, table
        if not callable(table):
            self.ready, self.table_bytes = True, table.nbytes
        #: Whether a chunk's bytes are whole rows, as they are delivered.
        self.whole = order == tuple(sorted(order)) and self.chunks[1:] == self.shape[1:]
        self.direct = self.whole and not filters
        self.decoded = not self.direct
        if self.direct:
            self.chunk_rows = 1
        else:
            # The packed chunk, the inflated one, and a copy where rows are picked or bytes unshuffled.
            self.scratch_bytes = 3 * self.chunk_bytes

    @cached_property
    def table(self) -> AnyArray:
        return (self._table() if callable(self._table) else self._table).transpose(self.order)

    def prepare(self) -> None:
        _ = self.table

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files, tag = super().origin()
        return files, f"{tag} by its chunk table"

    def will_need(self, low: int, high: int) -> None:
        for offset, size, _ in self.table[low // self.chunks[0] : -(-high // self.chunks[0])].ravel().tolist():
            self.file.will_need(offset, size)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if not out.size or (self.direct and self._read_direct(rows, out)):
            return
        height = self.chunks[0]
        if height == 1 and self.whole and self.filters:
            self._read_singles(rows, out)
        else:
            for band, positions in grouped(rows // height):
                pick = rows[positions] - band * height
                self._read_band(band, pick, out, positions)
        self.file.check()

    def _read_singles(self, rows: Indices, out: AnyArray) -> None:
        """Each row is a chunk. The kernel fetches the later ones while the first are inflated."""
        entries = self.table.reshape(-1)[rows].tolist()
        seen: dict[int, int] = {}
        for offset, size, _ in entries[1:]:
            self.file.will_need(offset, size)
        for index, (row, entry) in enumerate(zip(rows.tolist(), entries, strict=True)):
            if row in seen:
                out[index] = out[seen[row]]
            else:
                seen[row] = index
                self._decode(row, entry, out[index : index + 1])

    def _read_band(self, band: int, pick: Indices, out: AnyArray, positions: slice | Indices) -> None:
        """Fill `out[positions]` with the rows `pick` of the chunks that lie side by side in one band."""
        run = isinstance(positions, slice) and bool((pick[1:] - pick[:-1] == 1).all())
        if run and self.whole and len(pick) == self.chunks[0]:
            self._decode(band, self.table[band].item(), out[positions])
            return
        chosen = slice(pick[0], pick[-1] + 1) if run else pick
        for place in product(*map(range, self.table.shape[1:])):
            sides = [slice(i * size, (i + 1) * size) for i, size in zip(place, self.chunks[1:], strict=True)]
            values = self._chunk((band, *place))
            if self.whole and not run and isinstance(positions, slice) and values.dtype == out.dtype:
                values.take(pick, 0, out[positions], "clip")
            else:
                out[positions, *sides] = values[chosen]

    def read_box(self, box: Box) -> AnyArray:
        out = np.empty(boxes.shape_of(box), self.dtype)
        for place in boxes.places(box, self.chunks):
            # Where the chunk begins, counted from where the box does.
            lows = [i * size - side.start for i, size, side in zip(place, self.chunks, box, strict=True)]
            target = out[*(slice(max(low, 0), low + size) for low, size in zip(lows, self.chunks, strict=True))]
            taken = (slice(max(-low, 0), max(-low, 0) + size) for low, size in zip(lows, target.shape, strict=True))
            target[...] = self._chunk(place)[*taken]
        return out

    def _chunk(self, place: tuple[int, ...]) -> AnyArray:
        """One chunk in our order of axes, less what an edge chunk stores beyond the array."""
        values = self._decode(place[0], self.table[place].item()).transpose(self.order)
        return values[*(slice(n - i * size) for n, i, size in zip(self.shape, place, self.chunks, strict=True))]

    def _decode(self, band: int, entry: tuple[int, int, int], out: AnyArray | None = None) -> AnyArray:
        """A chunk as it is stored, in `out` if that is given."""
        offset, size, skipped = entry
        width = self.dtype.itemsize
        if not size:
            values = np.broadcast_to(self.fill, self.grid.chunks)
        else:
            applied = [each for bit, each in enumerate(self.filters) if not skipped >> bit & 1]
            raw = self._inflate(band, offset, size, DEFLATE in applied)
            if SHUFFLE in applied and width > 1:
                into = out if out is not None and self.grid.dtype == self.dtype else None
                values = np.empty(self.grid.chunks, self.grid.dtype) if into is None else into
                _unshuffle(raw, values.reshape(-1).view(np.uint8).reshape(-1, width))
            else:
                values = np.ndarray(self.grid.chunks, self.grid.dtype, raw)
        if out is not None and values is not out:
            out[...] = values
        return values

    def _inflate(self, band: int, offset: int, size: int, deflated: bool) -> bytes | bytearray:
        raw: bytes | bytearray = b""
        cause = "does not hold what the chunk's shape needs"
        if not 0 <= offset <= self.file.size - size:
            cause = "lies beyond the end of the file"
        elif self.chunk_bytes <= size * MAX_DEFLATE_RATIO:
            raw = self.file.read(offset, size)
            try:
                if deflated:
                    raw = deflate.zlib_decompress(raw, self.chunk_bytes)
            except deflate.DeflateError:
                raw, cause = b"", "does not inflate, or fails its checksum"
        if len(raw) != self.chunk_bytes:
            low = band * self.chunks[0]
            raise self.corrupt(low, low + self.chunks[0], f"the data at byte {offset:,} {cause}")
        return raw

    @cached_property
    def _bytes(self) -> Contiguous:
        """A row at every byte of the file, so that the tuned path reads rows by their offsets."""
        shape = (max(0, self.file.size - self.row_bytes + 1), *self.shape[1:])
        return Contiguous(self.file, self.label, 0, shape, self.grid.dtype, stride=1)

    def _read_direct(self, rows: Indices, out: AnyArray) -> bool:
        """Read uncompressed rows into place, unless a chunk of theirs is absent or unsound."""
        bands, within = np.divmod(rows, self.chunks[0])
        table = self.table.reshape(-1)
        starts = table["offset"][bands]
        sound = (starts >= 0) & (starts <= self.file.size - self.chunk_bytes)
        if not (sound & (table["size"][bands] == self.chunk_bytes)).all():
            return False
        offsets = starts + within * self.row_bytes
        cuts = np.flatnonzero(offsets[1:] - offsets[:-1] != self.row_bytes) + 1
        # A run costs about as much in Python as eight rows do.
        if 8 * (len(cuts) + 1) > len(rows):
            self._bytes.read_into(offsets, out)
        else:
            for low, high in pairwise([0, *cuts.tolist(), len(rows)]):
                self._bytes.read_into(offsets[low : low + 1], out[low:high])
        return True


def _unshuffle(raw: bytes | bytearray, out: AnyArray) -> None:
    """Interleave the planes of first bytes, second bytes and so on into `out`, which has a row an element."""
    planes = np.frombuffer(raw, np.uint8).reshape(out.shape[::-1])
    if len(planes) > len(out):
        out[...] = planes.T
        return
    # NumPy's own transposing copy would loop over an element's few bytes innermost.
    for byte, plane in enumerate(planes):
        out[:, byte] = plane
