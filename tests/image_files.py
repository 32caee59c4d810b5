"""Writers for the depths and layouts of image that Pillow cannot save. Values are (height, width, channels)."""

import struct
import zlib

import numpy as np


def packed_rows(values, bits, order=">"):
    """The bytes of each row, padded to a whole byte."""
    rows = values.reshape(len(values), -1)
    if bits % 8 == 0:
        return [row.astype(values.dtype.newbyteorder(order)).tobytes() for row in rows]
    digits = (rows[..., None] >> np.arange(bits)[::-1]) & 1
    return [np.packbits(row.reshape(-1).astype(np.uint8)).tobytes() for row in digits]


def png(values, bits, palette=None, orientation=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = values.shape
    colour_type = 3 if palette else {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))]
    if palette:
        chunks.append(chunk(b"PLTE", palette))
    if orientation:
        chunks.append(chunk(b"eXIf", b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, orientation, 0, 0)))
    chunks.append(chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in packed_rows(values, bits)))))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + chunk(b"IEND", b"")


def netpbm(values, maximum, text=False):
    """PGM or PPM, and with no maximum PBM."""
    height, width, channels = values.shape
    number = (1 if maximum is None else 2 if channels == 1 else 3) + (0 if text else 3)
    header = f"P{number}\n# a comment\n{width} {height}\n" + (f"{maximum}\n" if maximum else "")
    if text:
        return (header + "".join(" ".join(map(str, row.ravel())) + "\n" for row in values)).encode()
    return header.encode() + b"".join(packed_rows(values, 8 * values.itemsize if maximum else 1))


def tiff(values, bits, order="<", deflate=False, white_is_zero=False, planar=False, orientation=1, alpha=2):
    height, width, channels = values.shape
    planes = np.split(values, channels, 2) if planar else [values]
    strips = [b"".join(packed_rows(plane, bits, order)) for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    offsets = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {
        256: [width],
        257: [height],
        258: [bits] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels > 2 else 0 if white_is_zero else 1],
        273: offsets[:-1],
        274: [orientation],
        277: [channels],
        278: [height],
        279: list(map(len, strips)),
        284: [2 if planar else 1],
        **({338: [alpha]} if channels in (2, 4) else {}),
        339: [{"u": 1, "i": 2, "f": 3}[values.dtype.kind]] * channels,
    }
    body, entries = b"".join(strips) + b"\0" * (offsets[-1] % 2), b""
    for tag, numbers in tags.items():
        long = tag in (273, 279)
        data = struct.pack(f"{order}{len(numbers)}{'I' if long else 'H'}", *numbers)
        if len(data) > 4:
            body, data = body + data, struct.pack(order + "I", 8 + len(body))
        entries += struct.pack(order + "HHI4s", tag, 4 if long else 3, len(numbers), data)
    header = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "I", 8 + len(body))
    return header + body + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def bmp(values, bits, palette=b""):
    """Indices into an RGB palette, or for 16 bits, colours of 5 bits each."""
    height, width, _ = values.shape
    if bits == 16:
        values = (values @ np.array([1 << 10, 1 << 5, 1])).astype(np.uint16)
    table = b"".join(palette[at : at + 3][::-1] + b"\0" for at in range(0, len(palette), 3))
    body = b"".join(row + bytes(-len(row) % 4) for row in packed_rows(values[::-1], bits, "<"))
    info = struct.pack("<IiiHHIIiiII", 40, width, height, 1, bits, 0, len(body), 0, 0, len(table) // 4, 0)
    return b"BM" + struct.pack("<III", 54 + len(table) + len(body), 0, 54 + len(table)) + info + table + body
