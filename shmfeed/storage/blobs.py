"""Many strings of bytes in two flat buffers."""

from array import array


class Blobs:
    """A million Python objects would be copied into every worker, page by page, as their reference counts changed."""

    def __init__(self) -> None:
        self._heap, self._edges = bytearray(), array("q", [0])

    def append(self, blob: bytes | memoryview) -> None:
        self._heap += blob
        self._edges.append(len(self._heap))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> memoryview:
        """Nothing can be appended while the view lives."""
        return memoryview(self._heap)[self._edges[index] : self._edges[index + 1]]

    @property
    def nbytes(self) -> int:
        return len(self._heap) + 8 * len(self._edges)
