"""Random formats, modes, depths and sizes. A mask is what was written, and a picture is what Pillow shows.

SHMFEED_FORMAT_ROUNDS=5000 gives a long run.
"""

import io
import os
from typing import NamedTuple

import cv2
import image_files
import numpy as np
import pytest
from PIL import Image, ImageOps

import shmfeed

ROUNDS = int(os.environ.get("SHMFEED_FORMAT_ROUNDS", 100))
Image.init()


class Written(NamedTuple):
    extension: str
    data: bytes
    #: The stored numbers, without alpha and before any turn. None for a lossy format.
    values: np.ndarray | None
    orientation: int = 1
    #: What it should look like, where Pillow does not show it so.
    shown: np.ndarray | None = None
    #: Whether its numbers have no set range, so that it is no picture.
    mask_only: bool = False


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, channels, maximum, least=2):
    height, width = rng.integers(least, least + 40, 2)
    values = rng.integers(0, maximum, (height, width, channels), np.min_scalar_type(maximum), endpoint=True)
    values[0, 0], values[-1, -1] = 0, maximum
    return values


def colours(values):
    return values[..., : {2: 1, 4: 3}.get(values.shape[2])]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[274] = int(orientation)
    return tags


PILLOW_MODES = {
    ("PNG", "png"): "1 L LA P RGB RGBA I;16",
    ("TIFF", "tif"): "1 L LA P RGB RGBA CMYK I;16 I F",
    ("BMP", "bmp"): "1 L P RGB",
    ("DIB", "dib"): "L P RGB",
    ("GIF", "gif"): "L P",
    ("WEBP", "webp"): "RGB",
    ("PPM", "pnm"): "1 L RGB I;16 F",
    ("JPEG2000", "jp2"): "L LA RGB RGBA I;16",
    ("TGA", "tga"): "L LA P RGB RGBA",
    ("SGI", "sgi"): "L RGB RGBA",
    ("PCX", "pcx"): "1 L P",
}


def by_pillow(rng):
    (format, extension), modes = one_of(rng, *PILLOW_MODES.items())
    mode = one_of(rng, *modes.split())
    maximum = {"1": 1, "I;16": 65535, "I": 2**31 - 1, "F": 10**6}.get(mode, 255)
    values = numbers(rng, Image.getmodebands(mode), maximum, least=28 if format == "PCX" else 2)
    values = (values / 8).astype("f4") if mode == "F" else values
    packed = b"".join(image_files.packed_rows(values, 1)) if mode == "1" else values.tobytes()
    image = Image.frombytes(mode, values.shape[1::-1], packed)
    if mode == "P":
        image.putpalette(rng.bytes(768))
    orientation = rng.integers(1, 9) if format in ("PNG", "WEBP", "TIFF") else 1
    options = {"exif": exif(orientation), "lossless": True, "optimize": False}
    if format == "TIFF":
        options["compression"] = one_of(rng, None, "tiff_lzw", "packbits", "tiff_adobe_deflate")
    stored = values if mode == "CMYK" else colours(values)
    return Written(extension, saved(image, format, **options), stored, orientation, mask_only=mode in ("I", "F"))


def jpeg(rng):
    mode, orientation = one_of(rng, "L", "RGB", "RGB", "CMYK"), rng.integers(1, 9)
    image = Image.fromarray(numbers(rng, 3, 255)).resize(rng.integers(1, 200, 2).tolist()).convert(mode)
    options = {"progressive": rng.random() < 0.3, "quality": int(rng.integers(30, 100)), "exif": exif(orientation)}
    options |= one_of(rng, {"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"keep_rgb": True})
    return Written(one_of(rng, "jpg", "JPEG", "jpe"), saved(image, "JPEG", **options), None, orientation)


def by_opencv(rng):
    """Colour in 16 bits, and JPEGs with the rarer kinds of subsampling."""
    extension = one_of(rng, "png", "tif", "ppm", "jp2", "jpg")
    if extension == "jpg":
        sampling = one_of(rng, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440)
        picture = cv2.resize(numbers(rng, 3, 255), rng.integers(1, 200, 2).tolist())
        data = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling])[1]
        return Written(extension, data.tobytes(), None)
    values = numbers(rng, 3, 65535, least=32 if extension == "jp2" else 2)
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if extension == "jp2" else []
    return Written(extension, cv2.imencode(f".{extension}", values[..., ::-1], lossless)[1].tobytes(), values)


def png(rng):
    channels = rng.integers(1, 5)
    bits = one_of(rng, 1, 2, 4, 8, 16) if channels == 1 else one_of(rng, 8, 16)
    palette = rng.bytes(3 << bits) if channels == 1 and bits < 16 and rng.random() < 0.4 else None
    values, orientation = numbers(rng, channels, 2**bits - 1), rng.integers(1, 9)
    return Written("png", image_files.png(values, bits, palette, orientation), colours(values), orientation)


def netpbm(rng):
    maximum = one_of(rng, None, 1, 20, 255, 256, 4095, 65535)
    values = numbers(rng, one_of(rng, 1, 3) if maximum else 1, maximum or 1)
    extension = "pbm" if maximum is None else "pgm" if values.shape[2] == 1 else "ppm"
    return Written(
        extension, image_files.netpbm(values, maximum, text=rng.random() < 0.3), values if maximum else 1 - values
    )


def tiff(rng):
    kind, bits, channels = one_of(
        rng,
        *[("u", bits, 1) for bits in (1, 2, 4, 8, 12, 16, 32)],
        *[("u", bits, channels) for bits in (8, 16) for channels in (3, 4)],
        *[("i", bits, 1) for bits in (8, 16, 32)],
        *[("f", 32, 1), ("f", 64, 1), ("f", 32, 3)],
    )
    values = numbers(rng, channels, 2 ** min(bits, 32) - 1)
    values = (values / 7).astype(f"f{bits // 8}") if kind == "f" else values.view(f"{kind}{values.itemsize}")
    orientation = rng.integers(1, 9)
    data = image_files.tiff(
        values,
        bits,
        order="<" if (kind, bits) in [("u", 12), ("u", 32)] else one_of(rng, "<", ">"),
        deflate=rng.random() < 0.5,
        white_is_zero=kind == "u" and bits <= 8 and rng.random() < 0.5,
        planar=bits == 8 and channels == 3 and rng.random() < 0.5,
        orientation=orientation,
        alpha=one_of(rng, 1, 2),
    )
    shown = (values >> 4).astype(np.uint8) if bits == 12 else None
    return Written("tiff", data, colours(values), orientation, shown, mask_only=kind != "u" or bits == 32)


def bmp(rng):
    bits = one_of(rng, 1, 4, 8, 16)
    if bits == 16:
        values = numbers(rng, 3, 31)
        return Written("bmp", image_files.bmp(values, bits), values)
    grey = np.arange(2**bits, dtype=np.uint8).repeat(3).tobytes()
    palette = one_of(rng, rng.bytes(3 << bits), grey, b"\0\0\0\xff\xff\xff", b"\xff\xff\xff\0\0\0")
    values = numbers(rng, 1, len(palette) // 3 - 1)
    shown = np.frombuffer(palette, np.uint8).reshape(-1, 3)[values[..., 0]]
    return Written("bmp", image_files.bmp(values, bits, palette), values, shown=shown)


def upright(values, orientation):
    """As Pillow turns an image, for values of any type."""
    places = Image.fromarray(np.arange(values[..., 0].size, dtype=np.int32).reshape(values.shape[:2]))
    places.getexif()[274] = int(orientation)
    return values.reshape(-1, values.shape[2])[np.asarray(ImageOps.exif_transpose(places))]


def picture(written):
    if written.shown is not None:
        return Image.fromarray(upright(written.shown, written.orientation) * np.ones(3, np.uint8))
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(written.data)))
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image


def row(folder, size, mode):
    return shmfeed.images(folder, size=size, mode=mode).columns[0].read(np.arange(1))[0]


def check(written, folder, rng):
    if written.values is not None:
        expected = upright(written.values, written.orientation)
        times = rng.integers(1, 3, 2)
        expected = expected.repeat(times[0], 0).repeat(times[1], 1)
        mask = row(folder, expected.shape[:2], "mask")
        assert mask.shape == expected.shape
        np.testing.assert_array_equal(mask, expected)
    if written.mask_only:
        with pytest.raises(shmfeed.DataError, match=r'mode="mask"'):
            row(folder, (4, 4), "rgb")
        return
    image = picture(written)
    for mode, pillow_mode in [("rgb", "RGB"), ("grey", "L")]:
        expected, got = np.atleast_3d(image.convert(pillow_mode)), row(folder, image.size[::-1], mode)
        assert (got.shape, got.dtype) == (expected.shape, np.uint8)
        # A JPEG's grey is its stored luma, where Pillow's comes from colours that were clipped.
        assert np.abs(got.astype(int) - expected).mean() <= (2 if written.values is None else 0)


@pytest.mark.parametrize("write", [by_pillow, jpeg, by_opencv, png, netpbm, tiff, bmp])
def test_random_files_are_read_as_they_were_written(tmp_path, write):
    for seed in range(ROUNDS):
        rng = np.random.default_rng(seed)
        written = write(rng)
        path = tmp_path / f"{seed}.{written.extension}"
        path.write_bytes(written.data)
        try:
            check(written, tmp_path, rng)
        except Exception as error:
            error.add_note(f"The file is {path}.")
            raise
        path.unlink()
