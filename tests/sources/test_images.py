import gc
import io
import os
import pickle
import struct
import subprocess
import sys
import zlib

import image_files
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

import shmfeed
from shmfeed.errors import DataError, UsageError
from shmfeed.formats.images import decoding
from shmfeed.sources.images import images
from shmfeed.sources.rows import rows
from shmfeed.storage.files import SourceChangedError
from shmfeed.storage.paths import in_natural_order


def read(source, column=0):
    return source.columns[column].read(np.arange(len(source)))


def save(path, pixels, **options):
    """Write an array, an image, or a small image of one grey level."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(pixels, int):
        pixels = np.full((6, 8, 3), pixels, np.uint8)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def scene(height, width):
    """Smooth, and different under every flip and turn."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return (255 * np.dstack([y, x, y * x])).astype(np.uint8)


def by_pillow(path, size, mode="RGB"):
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.atleast_3d(image.convert(mode).resize(size[::-1], Image.Resampling.BILINEAR))


def distance(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other).mean()


def levels(source):
    return read(source)[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(("mode", "pillow_mode"), [("rgb", "RGB"), ("grey", "L")])
def test_corpus_images_look_as_pillow_shows_them(corpus, mode, pillow_mode):
    paths = sorted((corpus / "images").iterdir())
    assert len(paths) >= 8
    for path in paths:
        with Image.open(path) as image:
            full = ImageOps.exif_transpose(image).size[::-1]
        for size, tolerance in [(full, 0.5), ((224, 224), 4), ((40, 56), 5)]:
            (ours,) = read(images([path], size=size, mode=mode))
            assert ours.dtype == np.uint8
            assert distance(ours, by_pillow(path, size, pillow_mode)) < tolerance, (path.name, size)


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, extension, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{extension}", scene(90, 140), exif=exif)
    reference = save(tmp_path / "reference.png", scene(90, 140), exif=exif)
    assert distance(read(images([path], size=(20, 30)))[0], by_pillow(reference, (20, 30))) < 3


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.JPG", "RGB", {"progressive": True}),
        ("a.jpeg", "CMYK", {}),
        ("a.png", "P", {"transparency": bytes(range(200))}),
        ("a.PNG", "LA", {}),
        ("a.png", "1", {}),
        ("a.bmp", "RGB", {}),
        ("a.gif", "P", {}),
        ("a.ppm", "RGB", {}),
        ("a.Tiff", "RGBA", {"compression": "tiff_lzw"}),
        ("a.ico", "RGBA", {"sizes": [(50, 30)]}),
        ("a.dds", "RGB", {}),
        ("a.xbm", "1", {}),
        ("a.rgb", "RGB", {}),
        ("really_a_png.jpg", "RGB", {"format": "PNG"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_pixel_becomes_rgb(tmp_path, name, mode, options):
    path = save(tmp_path / name, Image.fromarray(scene(30, 50)).convert(mode), **options)
    assert distance(read(images(tmp_path, size=(30, 50)))[0], by_pillow(path, (30, 50))) < 0.5


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bit_images_are_scaled_and_not_clipped(tmp_path, name):
    save(tmp_path / name, np.array([[0, 256, 32768, 65535]], np.uint16))
    assert read(images(tmp_path, size=(1, 4), mode="grey")).ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 5), (3, 500), (500, 3), (129, 257)])
@pytest.mark.parametrize("size", [(8, 6), (32, 32)])
@pytest.mark.parametrize("mode", ["rgb", "grey"])
def test_any_shape_is_stretched_to_any_size(tmp_path, shape, size, mode):
    path = save(tmp_path / "a.jpg", scene(*shape), quality=95, subsampling=0)
    reference = by_pillow(path, size, "RGB" if mode == "rgb" else "L")
    assert distance(read(images(tmp_path, size=size, mode=mode))[0], reference) < 16


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("shape", [(640, 640), (601, 999), (20, 900)])
def test_fine_stripes_shrink_to_grey_without_moire(tmp_path, name, shape):
    save(tmp_path / name, np.broadcast_to(np.arange(shape[1], dtype=np.uint8) % 2 * 255, shape).copy())
    assert distance(read(images(tmp_path, size=(50, 50))), np.full((1, 50, 50, 3), 127)) < 8


@pytest.mark.parametrize("size", [(7, 9), (33, 47), (100, 131)])
@pytest.mark.parametrize(
    ("dtype", "values", "palette"),
    [("u1", [0, 3, 255], False), ("u1", [0, 3, 255], True), ("u2", [0, 300, 26001], False)],
)
def test_masks_hold_only_stored_values(tmp_path, size, dtype, values, palette):
    stored = np.random.default_rng(0).choice(np.array(values, dtype), (33, 47))
    image = Image.fromarray(stored)
    if palette:
        image.putpalette(np.random.default_rng(1).bytes(768))
    save(tmp_path / "a.png", image)
    (mask,) = read(images(tmp_path, size=size, mode="mask"))
    assert (mask.shape, mask.dtype) == ((*size, 1), dtype)
    assert set(np.unique(mask)) == set(values)
    nearest = Image.fromarray(stored.astype(np.int32)).resize(size[::-1], Image.Resampling.NEAREST)
    assert (mask[..., 0] == np.asarray(nearest)).mean() > 0.95


def test_colour_and_one_bit_masks_keep_their_values(tmp_path):
    colours = np.array([[[255, 0, 0], [0, 128, 7]]], np.uint8)
    save(tmp_path / "colour/a.png", colours)
    assert (read(images(tmp_path / "colour", size=(1, 4), mode="mask"))[0] == colours.repeat(2, 1)).all()
    save(tmp_path / "bits/a.png", np.array([[False, True]]))
    assert read(images(tmp_path / "bits", size=(1, 2), mode="mask")).ravel().tolist() == [0, 1]
    with pytest.raises(DataError, match=r"colour/a.png.*RGB colour"):
        read(images([tmp_path / "bits/a.png", tmp_path / "colour/a.png"], size=(1, 2), mode="mask"))


def test_what_a_mask_would_lose_is_an_error(tmp_path):
    drawn = np.zeros((2, 2, 4), np.uint8)
    drawn[0, 0, 3] = 255
    with pytest.raises(DataError, match=r"alpha\.png.*in the alpha channel"):
        read(images([save(tmp_path / "alpha.png", drawn)], size=(2, 2), mode="mask"))
    # The second of a hundred files is not among those whose headers are read at the start.
    colour = save(tmp_path / "colour.bmp", scene(40, 40))
    palette = save(tmp_path / "palette.png", Image.new("P", (1, 1)))
    with pytest.raises(DataError, match=r"palette\.png.*a palette, but other masks have 3"):
        read(images([colour, palette, *[colour] * 98], size=(2, 2), mode="mask"))


def test_a_tile_of_one_class_may_have_a_hole_in_its_alpha(tmp_path):
    save(tmp_path / "a.png", np.uint8([[[1, 255], [2, 255]]]))
    save(tmp_path / "b.png", np.uint8([[[3, 255], [3, 0]]]))
    assert read(images(tmp_path, size=(1, 2), mode="mask")).ravel().tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize("extension", ["png", "pbm", "pgm", "ppm", "tif"])
def test_a_boolean_mask_comes_back_as_pillow_saved_it(tmp_path, extension):
    save(tmp_path / f"a.{extension}", np.array([[True, False, False]]))
    assert read(images(tmp_path, size=(1, 3), mode="mask")).ravel().tolist() == [1, 0, 0]


def test_the_classes_of_a_grey_gif_are_never_renumbered(tmp_path):
    def mask(*classes):
        path = save(tmp_path / "a.gif", np.uint8([classes]), optimize=True)
        return read(images([path], size=(1, len(classes)), mode="mask")).ravel().tolist()

    assert (mask(0, 1, 2), mask(0, 255), mask(0, 0)) == ([0, 1, 2], [0, 1], [0, 0])
    for classes in [(0, 2), (0, 5), (0, 1, 3), (4, 4)]:
        with pytest.raises(UsageError, match=r"a\.gif: its classes may be its grey levels"):
            mask(*classes)


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f4"])
def test_a_tiff_of_one_band_may_call_it_a_plane(tmp_path, dtype, order):
    values = scene(5, 7)[..., 2:].astype(dtype)
    (tmp_path / "a.tif").write_bytes(image_files.tiff(values, 8 * values.itemsize, order=order, planar=True))
    np.testing.assert_array_equal(read(images(tmp_path, size=(5, 7), mode="mask"))[0], values)


def test_masks_of_several_depths_share_the_widest_type(tmp_path):
    for bits in (2, 4, 16):
        values = np.array([[[1], [2**bits - 1]]], np.min_scalar_type(2**bits - 1))
        (tmp_path / f"{bits}.png").write_bytes(image_files.png(values, bits))
    with shmfeed.start(shmfeed.Pipeline(images(tmp_path, size=(1, 2), mode="mask"), 3, shuffle=False)) as feed:
        (masks,) = feed
    assert (masks.dtype, masks.reshape(3, 2).tolist()) == (np.uint16, [[1, 3], [1, 15], [1, 65535]])


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("mode", ["rgb", "mask"])
def test_sixteen_bit_planes_are_right_or_refused(tmp_path, mode, deflate):
    values = scene(5, 7).astype(np.uint16) * 256 + 3
    (tmp_path / "a.tif").write_bytes(image_files.tiff(values, 16, deflate=deflate, planar=True))
    if deflate and mode == "rgb":
        assert (read(images(tmp_path, size=(5, 7)))[0] == scene(5, 7)).all()
    else:
        with pytest.raises(DataError, match="interleaved"):
            read(images(tmp_path, size=(5, 7), mode=mode))


def test_further_pages_are_never_dropped_but_an_animation_shows_its_first_frame(tmp_path):
    first, second = Image.new("L", (8, 6), 1), Image.new("L", (8, 6), 2)
    stack = save(tmp_path / "stack.tif", first, save_all=True, append_images=[second])
    pyramid = save(tmp_path / "pyramid.tif", first, save_all=True, append_images=[second.reduce(2)])
    film = save(tmp_path / "film.png", first, save_all=True, append_images=[second])
    assert levels(images([pyramid, film], size=(2, 2))) == [1, 1]
    for path, mode in [(stack, "rgb"), (stack, "mask"), (film, "mask")]:
        with pytest.raises(DataError, match=f"{path.name}: it has several"):
            read(images([path], size=(2, 2), mode=mode))


def test_images_are_found_whatever_their_names_and_clutter_is_not(tmp_path):
    names = {
        "0.jp2": None,
        "1.TGA": None,
        "2.pnm": None,
        "3": "PNG",
        "4.001": "BMP",
        "5.jpg?w=64": "JPEG",
        "6.pcx": None,
    }
    for level, (name, format) in enumerate(names.items()):
        save(tmp_path / "v1.0" / name, level, format=format)
    for name in ["._3", "3.png.bak", "3.png~", "3.tif.ovr"]:
        save(tmp_path / "v1.0" / name, 99, format="PNG")
    for name in ["a.txt", "a.json", ".DS_Store", "Thumbs.db", "LICENSE", "a.jpg:Zone.Identifier", "scene.hdr"]:
        (tmp_path / "v1.0" / name).write_text("BMW is no image")
    os.mkfifo(tmp_path / "v1.0/pipe")
    for source in (images(tmp_path, size=(2, 2)), images(tmp_path / "v1.0/*", size=(2, 2))):
        assert levels(source) == list(range(7))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.HEIC", b""),
        ("a.nef", b"II*\0"),
        ("a.exr", b""),
        ("IM0001", bytes(128) + b"DICM"),
        ("photo", b"\0\0\0\x18ftypheic"),
    ],
)
def test_an_image_that_cannot_be_read_is_not_left_out_silently(pets, name, data):
    (pets / "dog" / name).write_bytes(data)
    for given in (pets, pets / "dog/*"):
        with pytest.raises(DataError, match=f"{name} is an image in a format that"):
            images(given, size=(2, 2))
    assert levels(images(pets / "dog/*.bmp", size=(2, 2))) == [3]
    assert levels(images(pets, size=(2, 2), classes=["eel"])) == [4]


def test_linked_folders_are_read_and_a_broken_link_does_not_shift_the_labels(tmp_path):
    save(tmp_path / "elsewhere/1.png", 1)
    save(tmp_path / "train/dog/1.png", 2)
    (tmp_path / "train/cat").symlink_to(tmp_path / "elsewhere")
    assert levels(images(tmp_path / "train", size=(2, 2))) == [1, 2]
    (tmp_path / "elsewhere").rename(tmp_path / "unmounted")
    with pytest.raises(DataError, match="train/cat"):
        images(tmp_path / "train", size=(2, 2))


def test_brackets_and_colons_in_folder_names_are_plain_text(tmp_path):
    save(tmp_path / "set [v2] 12:30/a[1]/1.png", 1)
    save(tmp_path / "set [v2] 12:30/b:*/[2].png", 2)
    source = images(tmp_path / "set [v2] 12:30", size=(2, 2))
    with shmfeed.start(shmfeed.Pipeline(source, 2, shuffle=False), workers=1) as feed:
        ((x, y),) = feed
    assert (source.classes, x[:, 0, 0, 0].tolist(), y.tolist()) == (["a[1]", "b:*"], [1, 2], [0, 1])


@pytest.fixture
def pets(tmp_path):
    for level, name in enumerate(["cat/2.png", "cat/10.PNG", "cat/more/1.png", "dog/1.bmp", "eel/é 1.png"]):
        save(tmp_path / name, level)
    for litter in [".cache/1.png", "cat/.hidden.png", "__MACOSX/cat/._2.png"]:
        save(tmp_path / litter, 99)
    (tmp_path / "cat/Thumbs.db").write_text("no image")
    (tmp_path / "README.txt").write_text("no image")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[(f"cat/2.png{suffix}", "PNG") for suffix in ("_original", ".1", ".backup", ".tga")],
        ("cat/gone.png_original", "PNG"),
        ("cat/folder.ico", "ICO"),
        ("favicon.ico", "ICO"),
        ("stats.svg", b"<svg/>"),
        ("cat/2.bin", b"\xff\x0a\x46\x42"),
        ("cat/2.calib", b"P2 7.2e+02 0.0"),
        ("cat/2.NEF", b"II*\0"),
        ("cat/notes.sr", b"hello"),
        ("cat/depth/2.pfm", b"Pf 1 1 -1.0\n" + bytes(4)),
    ],
)
def test_what_lies_beside_photos_neither_adds_a_row_nor_stops_the_read(pets, name, content):
    path = pets / name
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        save(path, scene(16, 16), format=content)
    assert levels(images(pets, size=(2, 2))) == [0, 1, 2, 3, 4]
    assert levels(images(pets / "cat/*", size=(2, 2))) == [0, 1]


def test_a_broken_link_that_is_no_class_is_left_out(pets):
    for name, target in [("latest", pets / "runs/7"), ("best", "gone"), ("cat/0.lnk", pets / "gone")]:
        (pets / name).symlink_to(target)
    assert levels(images(pets, size=(2, 2))) == [0, 1, 2, 3, 4]


def test_depth_maps_are_read_where_they_are_all_there_is(tmp_path):
    (tmp_path / "a.pfm").write_bytes(b"Pf 1 1 -1.0\n" + struct.pack("<f", 2.5))
    for given in (tmp_path, tmp_path / "*"):
        assert levels(images(given, size=(1, 1), mode="mask")) == [2.5]


def test_subfolders_are_classes_and_litter_is_not(pets):
    source = pickle.loads(pickle.dumps(images(pets, size=(2, 2))))
    assert source.classes == ["cat", "dog", "eel"]
    assert levels(source) == [0, 1, 2, 3, 4]
    assert read(source, 1).tolist() == [0, 0, 0, 1, 2]
    assert source.describe(4) == str(pets / "eel/é 1.png")


def test_given_classes_set_the_labels(pets):
    source = images(pets, size=(2, 2), classes=["eel", "dog"])
    assert (levels(source), read(source, 1).tolist()) == ([4, 3], [0, 1])
    assert read(images(pets, size=(2, 2), classes=["ant", "cat", "dog", "eel"]), 1).tolist() == [
        1,
        1,
        1,
        2,
        3,
    ]
    listed = images([pets / "dog/1.bmp", pets / "cat/2.png"], size=(2, 2), classes=["cat", "dog"])
    assert (levels(listed), read(listed, 1).tolist()) == ([3, 0], [1, 0])
    with pytest.raises(UsageError, match=r"'dogs'.*cat, dog, eel"):
        images(pets, size=(2, 2), classes=["cat", "dogs"])


def test_images_come_alone_from_a_glob_or_without_classes(pets):
    for source, expected in [
        (images(pets, size=(2, 2), classes=False), [0, 1, 2, 3, 4]),
        (images(pets / "cat/*", size=(2, 2)), [0, 1]),
        (images(pets / "dog", size=(2, 2)), [3]),
    ]:
        assert (source.structure, source.classes, levels(source)) == (None, None, expected)


def test_images_outside_the_class_folders_are_not_lost_silently(pets):
    save(pets / "stray.png", 1)
    with pytest.raises(DataError, match=r"stray\.png lies outside"):
        images(pets, size=(2, 2))


def test_a_folder_is_in_the_same_natural_order_as_a_glob(tmp_path):
    names = ["a10", "a2", "a-1", "a_3", "B1", "10", "9", "a2b10", "a2b9", "b007", "b8"]
    paths = [str(save(tmp_path / f"{name}.png", 0)) for name in names]
    source = images(tmp_path, size=(1, 1))
    assert [source.describe(row) for row in range(len(names))] == in_natural_order(paths, "").paths
    with pytest.raises(UsageError, match="Pass a list"):
        rows((source, np.arange(len(names))))


def test_folders_pair_by_name_whatever_the_extension(tmp_path):
    for level, name in enumerate(["2", "10", "a", "a.k"]):
        save(tmp_path / f"images/{name}.bmp", level)
        save(tmp_path / f"masks/{name}.png", np.full((3, 3), level, np.uint8))

    def pair():
        return rows((images(tmp_path / "images", size=(2, 2)), images(tmp_path / "masks", size=(2, 2), mode="mask")))

    with shmfeed.start(shmfeed.Pipeline(pair(), 4, shuffle=True), workers=1) as feed:
        ((x, y),) = feed
    assert sorted(y[:, 0, 0, 0]) == [0, 1, 2, 3]
    assert (x == y).all()
    (tmp_path / "masks/10.png").rename(tmp_path / "masks/11.png")
    with pytest.raises(DataError, match=r"'10'.*no file of the same name"):
        pair()


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize("drawn_upright", [False, True])
def test_a_mask_never_lies_across_its_turned_image(tmp_path, drawn_upright, tagged, extension):
    exif, pixels = Image.Exif(), scene(20, 30)
    exif[0x0112] = 6
    for name in "ab":
        save(tmp_path / f"images/{name}.jpg", pixels, exif=exif)
        mask = np.rot90(pixels, -1) if drawn_upright else pixels
        save(tmp_path / f"masks/{name}.{extension}", mask, **({"exif": exif} if tagged else {}))
    pictures, masks = images(tmp_path / "images", size=(8, 8)), images(tmp_path / "masks", size=(8, 8), mode="mask")
    pair = rows((pictures[1:], masks[1:]))
    if drawn_upright == tagged:
        for _ in ("before the picture has been read", "after it"):
            with pytest.raises(UsageError, match=rf"b\.jpg and its mask .*b\.{extension} lie across"):
                read(pair, 1)
            read(pair)
    else:
        assert distance(read(pair), read(pair, 1)) < 8


def test_a_picture_that_was_just_read_is_not_opened_again_for_its_mask(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = save(tmp_path / "a.jpg", scene(20, 30), exif=exif)
    # Pillow cannot open a TIFF of float64.
    (tmp_path / "a.tif").write_bytes(image_files.tiff(np.ones((20, 30, 1)), 64))
    pair = rows((images([picture], size=(2, 2)), images([tmp_path / "a.tif"], size=(2, 2), mode="mask")))
    read(pair)
    picture.unlink()
    with pytest.raises(UsageError, match="lie across"):
        read(pair, 1)


def test_a_mask_is_not_held_against_the_image_of_another_pair(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, wide = (
        images([save(tmp_path / f"{name}.jpg", scene(20, 30), **options)], size=(2, 2))
        for name, options in [("turned", {"exif": exif}), ("wide", {})]
    )
    tall_mask, wide_mask = (
        images([save(tmp_path / f"{level}.png", np.full(shape, level, np.uint8))], size=(2, 2), mode="mask")
        for level, shape in [(1, (30, 20)), (2, (20, 30))]
    )
    pairs = rows((turned, tall_mask, wide, wide_mask))
    assert (read(pairs, 1).max(), read(pairs, 3).max()) == (1, 2)
    with pytest.raises(UsageError, match="lie across"):
        read(rows((rows((turned, wide_mask)), rows((wide, wide_mask)))), 1)


def test_paths_are_not_held_as_python_objects(tmp_path):
    first = save(tmp_path / "0.png", 0)
    for number in range(1, 5000):
        os.link(first, tmp_path / f"{number}.png")
    pickled = pickle.dumps(images(tmp_path, size=(1, 1)))
    gc.collect()
    before = sys.getallocatedblocks()
    source = pickle.loads(pickled)
    assert sys.getallocatedblocks() - before < 500
    assert len(pickled) < 56 * len(source)


def encoded(format):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(buffer, format)
    return buffer.getvalue()


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return encoded("PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded("PNG")[33:]


def jpeg_claiming(side):
    data = encoded("JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]


BROKEN = {
    "empty.jpg": (b"", "empty"),
    "page.jpg": (b"<html>404</html>", "no sound header"),
    "cut.jpg": (encoded("JPEG")[:1500], "truncated"),
    "holed.jpg": (encoded("JPEG")[:1500] + b"\xff\xd9", "premature end"),
    "cut.png": (encoded("PNG")[:1500], "truncated"),
    "cut.webp": (encoded("WEBP")[:1500], ""),
    "cut.tif": (encoded("TIFF")[:1500], ""),
    "huge.png": (png_claiming(2_000_000_000), "limit"),
    "large.png": (png_claiming(13_000), "limit"),
    "huge.jpg": (jpeg_claiming(65_000), "limit"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_image_is_named_with_its_cause(tmp_path, name):
    data, cause = BROKEN[name]
    (tmp_path / name).write_bytes(data)
    source = images(tmp_path, size=(8, 8))
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        read(source)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("pixels", "mode"), [("RGB", "grey"), ("CMYK", "rgb"), ("L", "mask")])
def test_no_truncated_jpeg_is_filled_in(tmp_path, pixels, mode, progressive, ending):
    path = save(tmp_path / "a.jpg", Image.open(io.BytesIO(encoded("PNG"))).convert(pixels), progressive=progressive)
    path.write_bytes(path.read_bytes()[:-100] + ending)
    with pytest.raises(DataError, match=r"a\.jpg"):
        read(images(tmp_path, size=(8, 8), mode=mode))


def test_a_jpeg_decoder_that_disagrees_with_pillow_is_caught_for_each_layout(tmp_path, monkeypatch):
    full, halved = (save(tmp_path / f"{each}.jpg", scene(64, 64), subsampling=each) for each in (0, 2))
    monkeypatch.setattr(decoding, "_compared", set())
    assert distance(read(images([full], size=(64, 64)))[0], scene(64, 64)) < 2
    decode = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda data, colours, **options: decode(data, "BGR", **options))
    with pytest.raises(UsageError, match=r"2\.jpg.*decode it differently"):
        read(images([full, halved], size=(64, 64)))


def test_harmless_padding_in_a_jpeg_is_read(tmp_path):
    data = encoded("JPEG")
    (tmp_path / "a.jpg").write_bytes(data)
    (tmp_path / "b.jpg").write_bytes(data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    assert distance(*read(images(tmp_path, size=(64, 64)))) < 0.5


def test_a_feed_skips_broken_images_and_delivers_the_rest_once(tmp_path):
    for level in range(20):
        save(tmp_path / f"{level % 2}/{level}.png", level)
    for name, (data, _) in BROKEN.items():
        (tmp_path / "0" / name).write_bytes(data)
    source = images(tmp_path, size=(4, 5))
    with shmfeed.start(shmfeed.Pipeline(source, 15, shuffle=True, on_error="skip"), workers=2) as feed:
        x, y = map(np.concatenate, zip(*feed, strict=True))
    assert x.shape == (20, 4, 5, 3)
    assert sorted(x[:, 0, 0, 0]) == list(range(20))
    assert (x[:, 0, 0, 0] % 2 == y).all()
    with pytest.raises(DataError, match="Cannot read the image"):  # noqa: SIM117
        with shmfeed.start(shmfeed.Pipeline(source, 15, shuffle=False), workers=1) as feed:
            list(feed)


@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: path.write_bytes(b"x"), lambda path: os.utime(path, (1, 1))]
)
def test_a_changed_file_is_not_a_bad_sample(tmp_path, change):
    path = save(tmp_path / "a.png", 1)
    source = images(tmp_path, size=(2, 2))
    change(path)
    with pytest.raises(SourceChangedError, match=r"a\.png"):
        read(source)


def test_odd_folders_are_refused_and_never_hang(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        images(tmp_path, size=(2, 2))
    with pytest.raises(DataError, match="No such file"):
        images(tmp_path / "absent", size=(2, 2))
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(DataError, match=r"pipe\.png"):
        read(images(tmp_path, size=(2, 2)))
    (tmp_path / "pipe.png").rename(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(DataError, match="links back"):
        images(tmp_path, size=(2, 2))


@pytest.mark.parametrize(
    "wrong",
    [
        {"size": 224},
        {"size": (224, 224, 3)},
        {"size": (0, 4)},
        {"size": (2.0, 2)},
        {"size": (10**6, 10**6)},
        {"mode": "bgr"},
        {"classes": "cat"},
        {"classes": []},
        {"classes": ["cat", "cat"]},
    ],
)
def test_a_wrong_argument_is_named(pets, wrong):
    with pytest.raises(UsageError, match=f"^{next(iter(wrong))} must"):
        images(pets, **{"size": (2, 2), **wrong})


def run(script, *arguments):
    command = [sys.executable, "-c", "import sys, numpy, shmfeed\n" + script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_missing_extra_names_the_install_command(pets):
    result = run("sys.modules['PIL'] = None; shmfeed.images(sys.argv[1], size=(2, 2))", pets)
    assert 'pip install ".[images]"' in result.stderr


MEASURE = """
import re
def kib(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
array = shmfeed.images(sys.argv[1], size=(224, 224), mode=sys.argv[2]).columns[0].shards[0]
array.prepare()
out = numpy.ones((2, *array.shape[1:]), array.dtype)
open("/proc/self/clear_refs", "w").write("5")
before = kib("VmRSS") - kib("RssFile")
array.read_into(numpy.array([0, 0]), out)
print((kib("VmHWM") - kib("RssFile") - before) * 1024 / array.scratch_bytes)
"""


@pytest.mark.parametrize(
    ("name", "pixels", "mode", "options"),
    [
        ("a.jpg", "RGB", "rgb", {}),
        ("a.jpg", "RGB", "rgb", {"progressive": True, "subsampling": 0}),
        ("a.png", "RGBA", "rgb", {"compress_level": 1}),
        ("a.png", "L", "mask", {}),
        ("a.webp", "RGB", "rgb", {"method": 0}),
        ("a.jp2", "RGB", "rgb", {}),
    ],
)
def test_decoding_stays_within_the_scratch_it_declares(tmp_path, name, pixels, mode, options):
    save(tmp_path / name, Image.fromarray(scene(150, 200)).resize((2000, 1500)).convert(pixels), **options)
    assert float(run(MEASURE, tmp_path, mode).stdout) < 1
