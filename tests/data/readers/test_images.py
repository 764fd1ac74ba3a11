import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from quantmill.data.checks import leakage
from quantmill.errors import InputError
from quantmill.settings import EvalSettings
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def bytes_model(height, width):
    return model(spec("x", "n", height, width, 3, dtype="uint8"))


def test_a_float_rgb_input_gets_imagenet_statistics(tmp_path):
    save(tmp_path / "a.png", pixels := noise(8, 8))
    expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    nchw, nhwc = model(spec("x", "n", 3, 8, 8)), model(spec("x", "n", 8, 8, 3))
    np.testing.assert_allclose(gathered(in_order(nchw, tmp_path))[0], expected.transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_allclose(gathered(in_order(nhwc, tmp_path))[0], expected, atol=1e-6)
    np.testing.assert_allclose(
        gathered(in_order(nhwc, tmp_path, channel_order="bgr"))[0], expected[..., ::-1], atol=1e-6
    )
    assert "8x8, RGB, NCHW, 0 to 1, mean [0.485,0.456,0.406]" in opened(nchw, tmp_path).description


def test_given_statistics_are_in_the_models_order_and_change_the_digest(tmp_path):
    save(tmp_path / "a.png", pixels := noise(8, 8))
    interface, settings = model(spec("x", "n", None, None, None)), {"layout": "nhwc", "crop": 8, "pixel_max": 255}
    samples = in_order(interface, tmp_path, channel_order="bgr", mean=[104, 117, 123], std=2, **settings)
    np.testing.assert_allclose(gathered(samples)[0], (pixels[..., ::-1] - np.array([104, 117, 123])) / 2)
    assert samples.digest != in_order(interface, tmp_path, channel_order="bgr", mean=104, std=2, **settings).digest


@pytest.mark.parametrize("shape", [("n", 1, 4, 4), ("n", 4, 4, 1), ("n", 4, 4)])
def test_a_grey_model(tmp_path, shape):
    shape = tuple(6 if size == 4 else size for size in shape)
    save(tmp_path / "a.png", np.full((6, 6, 3), 51, np.uint8))
    np.testing.assert_allclose(
        gathered(in_order(model(spec("x", *shape)), tmp_path)), np.full((1, *shape[1:]), 0.2), 1e-6
    )


def test_a_slightly_larger_image_is_only_cropped_and_a_photo_is_resized_first(tmp_path):
    save(tmp_path / "a.png", near := noise(227, 227))
    save(tmp_path / "b.png", photo := noise(300, 450))
    first, second = gathered(in_order(bytes_model(224, 224), tmp_path))
    np.testing.assert_array_equal(first, near[2:226, 2:226])
    resized = np.asarray(Image.fromarray(photo).resize((384, 256), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(second, resized[16:240, 80:304])


def test_letterbox_and_stretch(tmp_path):
    save(tmp_path / "a.png", np.zeros((10, 20, 3), np.uint8))
    boxed = gathered(in_order(bytes_model(8, 8), tmp_path, resize="letterbox"))[0]
    assert boxed[:, 0, 0].tolist() == [114, 114, 0, 0, 0, 0, 114, 114]
    save(tmp_path / "a.png", pixels := noise(8, 4))
    stretched = gathered(in_order(bytes_model(8, 8), tmp_path, resize="stretch", interpolation="nearest"))[0]
    np.testing.assert_array_equal(stretched, pixels.repeat(2, axis=1))


def test_evaluation_images_may_be_prepared_differently(tmp_path):
    save(tmp_path / "a.png", pixels := noise(16, 16))
    split = opened(bytes_model(8, 8), tmp_path, evaluation=EvalSettings(path=str(tmp_path), resize="none"))
    np.testing.assert_array_equal(gathered(split.verify)[0], pixels[4:12, 4:12])
    assert not np.array_equal(gathered(split.fit), gathered(split.verify))
    assert "(1 of" in leakage(split, trains=False)[1]


def test_an_open_size_follows_the_settings_and_the_mask_follows_the_image(tmp_path):
    save(tmp_path / "a.png", noise(10, 20))
    save(tmp_path / "b.png", noise(30, 10))
    interface = model(spec("x", "n", "channels", "h", "w"), spec("pixel_mask", "n", None, None, dtype="int64"))
    assert gathered(in_order(interface, tmp_path)).shape == (2, 3, 224, 224)
    wide, tall = in_order(interface, tmp_path, resize=5).batches()
    assert (wide.inputs["x"].shape, tall.inputs["x"].shape) == ((1, 3, 5, 10), (1, 3, 15, 5))
    np.testing.assert_array_equal(tall.inputs["pixel_mask"], np.ones((1, 15, 5), np.int64), strict=True)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPEG", Image.new("RGB", (8, 8), (200, 100, 50)), (200, 100, 50)),
        ("a.webp", Image.new("RGB", (8, 8), (200, 100, 50)), (200, 100, 50)),
        ("a.bmp", Image.new("RGB", (8, 8), (200, 100, 50)), (200, 100, 50)),
        ("grey.png", Image.new("L", (8, 8), 77), (77, 77, 77)),
        ("bits.png", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("palette.png", Image.new("RGB", (8, 8), (200, 100, 50)).quantize(2), (200, 100, 50)),
        ("solid.png", Image.new("RGBA", (8, 8), (200, 100, 50, 255)), (200, 100, 50)),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (55, 155, 205, 0)), (200, 100, 50)),
        ("deep.png", Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), (100, 100, 100)),
    ],
)
def test_formats_and_modes(tmp_path, name, image, colour):
    save(tmp_path / name, image, quality=100)
    found = gathered(in_order(bytes_model(8, 8), tmp_path))
    np.testing.assert_allclose(found, np.broadcast_to(colour, (1, 8, 8, 3)), atol=2)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    save(tmp_path / "a.png", pixels := noise(6, 8), exif=exif)
    np.testing.assert_array_equal(gathered(in_order(bytes_model(8, 6), tmp_path))[0], np.rot90(pixels, -1))


@pytest.mark.parametrize(("folders", "labels"), [(["dog", "cat"], [0, 1]), (["2", "10"], [10, 2])])
def test_class_folders_among_stray_files(tmp_path, folders, labels):
    for folder in folders:
        save(tmp_path / folder / "a.png", noise(8, 8))
        for stray in ("Thumbs.db", "._a.png", "a.txt", "b.txt"):
            (tmp_path / folder / stray).write_text("stray")
        (tmp_path / folder / "loop").symlink_to(tmp_path)
    save(tmp_path / ".ipynb_checkpoints" / "a.png", noise(8, 8))
    assert labels_of(in_order(bytes_model(8, 8), tmp_path)) == labels


@pytest.mark.parametrize("content", [b"", b"<html>"])
def test_an_unreadable_image_is_named_on_opening(tmp_path, content):
    save(tmp_path / "a.png", noise(8, 8))
    (tmp_path / "broken.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"broken\.jpg cannot be read"):
        opened(bytes_model(8, 8), tmp_path)


def test_a_truncated_image_is_named(tmp_path):
    save(tmp_path / "cut.jpg", noise(64, 64))
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    with pytest.raises(InputError, match=r"cut\.jpg cannot be read"):
        opened(bytes_model(8, 8), tmp_path)


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    save(tmp_path / "huge.png", noise(1, 1))
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png has over 150,000,000 pixels"):
        opened(bytes_model(8, 8), tmp_path)


@pytest.mark.parametrize(
    ("input_spec", "settings", "message"),
    [
        (spec("x", "n", 3, 8, 8), {"crop": 6}, "The crop is 6x6"),
        (spec("x", "n", 3, 8, 8), {"resize": 4}, "too small to crop"),
        (spec("x", "n", 3, 8, 8), {"layout": "nhwc"}, "8 channels"),
        (spec("x", "n", 3, 8, 8), {"mean": [0, 0]}, "2 values"),
        (spec("x", "n", 3, 8, 8), {"mean": 127.5}, "pixel_max=255"),
        (spec("x", "n", 3, 8, 8, dtype="uint8"), {"std": 2}, "as they are"),
        (spec("x", "n", 64), {}, "no image"),
    ],
)
def test_settings_that_contradict_the_model(tmp_path, input_spec, settings, message):
    save(tmp_path / "a.png", noise(8, 8))
    with pytest.raises(InputError, match=message):
        opened(model(input_spec), tmp_path, **settings)


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["train/cat", "train/dog", "val/cat", "val/dog"], [0, 1, 0, 1]),
        (["extra/dog", "Test/cat", "Training/dog"], [0, 1, 1]),
        (["pets/train2017/dog", "pets/val2017/cat"], [1, 0]),
        (["train/cat", "train/dog"], [0, 1]),
        (["test", "train", "val"], None),
        (["bus/red", "train/red"], [0, 1]),
        (["bullet_train", "freight_train"], [0, 1]),
    ],
)
def test_the_folders_of_a_split_are_not_classes(tmp_path, folders, labels):
    for folder in folders:
        save(tmp_path / folder / "a.png", noise(8, 8))
    samples = in_order(bytes_model(8, 8), tmp_path)
    assert (len(samples), labels_of(samples) if samples.has_labels else None) == (len(folders), labels)


def test_skipped_files_are_counted_and_named(tmp_path):
    save(tmp_path / "a.png", noise(8, 8))
    for name in ("Thumbs.db", ".DS_Store", "z.npy", *(f"{number}.heic" for number in range(6))):
        (tmp_path / name).write_text("other")
    (tmp_path / "labels.csv").write_text("file,label\na.png,1\n")
    assert (
        f"Read 1 image file in {tmp_path}, and skipped 7: z.npy, 0.heic, 1.heic, 2.heic, 3.heic and 2 more."
        in opened(bytes_model(8, 8), tmp_path).warnings
    )


def colour_png_of_16_bits(value):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = zlib.compress((b"\0" + struct.pack(">H", value) * 3 * 8) * 8)
    header = struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def test_deep_images_that_come_out_black_are_named(tmp_path):
    save(tmp_path / "12.png", np.full((8, 8), 4095, np.uint16))
    save(tmp_path / "32.tif", np.full((8, 8), 255, np.int32))
    (tmp_path / "colour.png").write_bytes(colour_png_of_16_bits(4095))
    save(tmp_path / "night.png", np.full((8, 8), 3, np.uint8))
    save(tmp_path / "sound.png", np.full((8, 8), 30000, np.uint16))
    (tmp_path / "sound_colour.png").write_bytes(colour_png_of_16_bits(30000))
    (warning,) = in_order(bytes_model(8, 8), tmp_path).source.warnings
    assert "Found 3 files" in warning and "nearly black: 12.png, 32.tif, colour.png." in warning


@pytest.mark.parametrize(("value", "dtype"), [(70000, np.int32), (-1000, np.int32), (0.5, np.float32)])
def test_pixels_of_no_known_range_are_refused(tmp_path, value, dtype):
    save(tmp_path / "a.tif", np.full((8, 8), value, dtype))
    with pytest.raises(InputError, match=r"a\.tif cannot be read .* in an \.npy"):
        opened(bytes_model(8, 8), tmp_path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_damaged_exif_does_not_refuse_sound_pixels(tmp_path, name):
    def read(exif):
        save(tmp_path / name, noise(8, 8), exif=exif)
        return gathered(in_order(bytes_model(8, 8), tmp_path))[0]

    upright = read(b"")
    np.testing.assert_array_equal(read(b"Exif\0\0not a TIFF header"), upright)
    tags = struct.pack("<HHHI4sHHIII", 2, 0x011A, 7, 1, b"a", 0x0128, 3, 1, 2, 0)  # A resolution of one byte.
    np.testing.assert_array_equal(read(b"Exif\0\0II*\0\x08\0\0\0" + tags), upright)
    # A sound orientation, a quarter turn, beside a resolution that is stored as text.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc", 0)
    np.testing.assert_array_equal(read(b"Exif\0\0II*\0\x08\0\0\0" + tags), np.rot90(upright, -1))
