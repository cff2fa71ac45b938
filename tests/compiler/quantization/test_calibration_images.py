"""Image directories as calibration data, observed through the samples that the vendor config gets."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

from compiler import InputError, compile_model
from compiler.cli import main
from compiler.testing import parse
from tests.small_models import build_model_from_text

SINGLE = build_model_from_text("y = Conv(x, w)", "float[1,3,4,5] x", w=(4, 3, 1, 1))
STEREO = build_model_from_text(
    "d = Sub(left, right); y = Conv(d, w)", "float[1,3,4,5] left, float[1,3,4,5] right", w=(4, 3, 1, 1)
)
RAMP = np.linspace(0, 1, 20).reshape(4, 5)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()


def save_image(name, pixels, **options):
    """Save an array, or a constant gray level, below `images`."""
    path = Path("images", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((4, 5), pixels, np.uint8) if np.isscalar(pixels) else pixels).save(path, **options)


def calibrate(model=SINGLE, calibrate="images", **options):
    result = compile_model(model, "bayes-e", calibrate=calibrate, verify=False, **{"std": 255} | options)
    result.save_vendor_config("c.yaml", "out.onnx")
    return "\n".join(result.report.notes)


def read_vendor_samples(input_index=0):
    paths = sorted(Path(f"c.yaml.calibration/{input_index}_f32").iterdir(), key=lambda path: int(path.stem))
    return np.stack([np.fromfile(path, np.float32).reshape(3, 4, 5) for path in paths])


def read_gray_levels(input_index=0):
    return read_vendor_samples(input_index)[:, 0, 0, 0].tolist()


def test_image_modes_and_other_files():
    Image.new("L", (9, 30), 10).save("images/a.PNG")
    Image.new("RGBA", (7, 7), (20, 30, 40, 128)).save("images/b.png")
    save_image("more/c.png", np.full((3, 3), 50 * 257, np.uint16))
    Path("images/labels.txt").write_text("cat")
    Path("images/broken.jpg").write_bytes(b"\xff\xd8\xff\xe0")
    Path("images/.DS_Store").write_text("")
    assert "2, first broken.jpg" in calibrate()
    assert read_vendor_samples()[:, :, 0, 0].tolist() == [[10] * 3, [20, 30, 40], [50] * 3]


@pytest.mark.parametrize("image_count", [100, 101])
def test_label_files_do_not_reduce_the_sample_count(image_count):
    for index in range(image_count):
        save_image(f"{index:03}.png", index)
        Path(f"images/{index:03}.txt").write_text("0 .5 .5 .1 .1\n")
    calibrate()
    assert read_gray_levels() == list(range(100))


def test_linked_directories_are_read_once():
    save_image("a.png", 1)
    save_image("../store/b.png", 2)
    save_image("../unrelated.png", 3)
    for link, target in {"images/linked": "../store", "store/cycle": "../images", "images/parent": ".."}.items():
        os.symlink(target, link)
    os.symlink("absent.png", "images/dangling.png")
    calibrate()
    assert read_gray_levels() == [1, 2]


@pytest.mark.parametrize(
    ("left", "right"),
    [("{}.png", "{}.png"), ("{}.png", "{}.bmp"), ("cam0_{}.png", "cam1_{}.png"), ("day/{}L.png", "day/{}R.png")],
)
def test_inputs_are_paired_by_name(left, right):
    for index in range(5):
        save_image(f"left/{left.format(index)}", index)
        save_image(f"right/{right.format(index)}", 100 + index)
    os.truncate(f"images/left/{left.format(1)}", 45)
    os.remove(f"images/right/{right.format(3)}")
    Path("images/right/Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    assert "another input lacks: 1" in calibrate(STEREO)
    assert (read_gray_levels(0), read_gray_levels(1)) == ([0, 2, 4], [100, 102, 104])


def test_inputs_without_common_names_are_rejected():
    for name in ("left/1", "left/2", "right/3", "right/4"):
        save_image(f"{name}.png", 0)
    with pytest.raises(InputError, match="cannot pair the images by name"):
        calibrate(STEREO)


@pytest.mark.parametrize(
    ("suffix", "dtype", "full_scale"),
    [
        *(("png", np.uint16, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        ("tif", np.int32, 4095),
        *(("tif", np.float32, full_scale) for full_scale in (1, 255, 65535)),
    ],
)
def test_high_bit_depths_are_scaled_by_the_whole_set(suffix, dtype, full_scale):
    save_image(f"bright.{suffix}", (RAMP * full_scale).astype(dtype))
    save_image(f"dark.{suffix}", (RAMP * full_scale / 8).astype(dtype))
    assert f"range 0 to {full_scale} to" in calibrate()
    np.testing.assert_allclose(read_vendor_samples()[:, 1], [RAMP * 255, RAMP * 255 / 8], atol=1)


@pytest.mark.parametrize("full_scale", [1023, 65535])
def test_16_bit_color_png(full_scale):
    def encode_chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    pixels = (np.dstack([RAMP, 1 - RAMP, RAMP / 2]) * full_scale).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", 5, 4, 16, 2, 0, 0, 0)), (b"IDAT", rows), (b"IEND", b"")]
    Path("images/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks))
    calibrate()
    np.testing.assert_allclose(read_vendor_samples()[0], pixels.transpose(2, 0, 1) / full_scale * 255, atol=1e-4)


@pytest.mark.parametrize("pixels", [RAMP * 2 - 1, RAMP * 8, RAMP * 1e6, RAMP * np.nan])
def test_float_images_of_unknown_range_are_rejected(pixels):
    save_image("a.tif", pixels.astype(np.float32))
    with pytest.raises(InputError, match="no known pixel range"):
        calibrate()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_exif_orientation(suffix):
    expected = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        shape = (4, 5, 3) if orientation < 5 else (5, 4, 3)
        save_image(f"{orientation}.{suffix}", np.arange(60, dtype=np.uint8).reshape(shape), exif=exif)
        with Image.open(f"images/{orientation}.{suffix}") as image:
            expected.append(np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1))
    calibrate()
    np.testing.assert_array_equal(read_vendor_samples(), expected)


def test_malformed_exif_keeps_the_image_and_its_orientation():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a rational as text
    upright = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    save_image("a.png", np.rot90(upright), exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    save_image("b.png", upright, exif=b"Exif\0\0garbage")
    calibrate()
    np.testing.assert_array_equal(read_vendor_samples(), [upright.transpose(2, 0, 1)] * 2)


@pytest.mark.parametrize("options", ["", "--input-format bgr", "--resize-from 8x10", "--std left=255"])
def test_float_input_requires_normalization(capsys, options):
    onnx.save(STEREO, "model.onnx")
    save_image("left/a.png", 1)
    save_image("right/a.png", 1)
    assert main(f"compile model.onnx -t bayes-e -o out.onnx --calibrate images {options}".split()) == 2
    assert "--mean and --std" in capsys.readouterr().err
    assert not Path("out.onnx").exists()


def test_stated_normalization_is_accepted():
    save_image("a.png", 200)
    relu = parse("g (float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y) { y = Relu(x) }")
    unscaled = compile_model(relu, "onnx", std=1, calibrate="images")
    recompiled = compile_model(unscaled.model, "onnx", calibrate="images")
    as_uint8 = compile_model(relu, "onnx", input_format="uint8", calibrate="images")
    assert [result.precision.ranges["y"][1].max() for result in (unscaled, recompiled, as_uint8)] == [200] * 3


@pytest.mark.parametrize("input_format", [None, "uint8:nhwc:bgr"])
def test_images_are_normalized_once(input_format):
    Image.new("RGB", (8, 8), (110, 120, 130)).save("images/a.png")
    relu = parse("g (float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y) { y = Relu(x) }")
    result = compile_model(relu, "onnx", calibrate="images", mean=100, std=[10, 5, 2], input_format=input_format)
    np.testing.assert_allclose(result.precision.ranges["y"][1], [1, 4, 15], rtol=1e-5)


def test_directory_without_images_is_rejected():
    Path("images/notes.txt").write_text("none")
    with pytest.raises(InputError, match="no readable image"):
        calibrate()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_surplus_samples_of_an_earlier_compilation_are_deleted(has_checksums):
    calibrate(calibrate=np.ones((5, 3, 4, 5)))
    if not has_checksums:  # as earlier releases left the directory
        Path("c.yaml.files.sha256").unlink(missing_ok=True)
    calibrate(calibrate=np.full((2, 3, 4, 5), 2))
    assert read_gray_levels() == [2, 2]


def test_recompiling_without_samples_deletes_only_unmodified_ones():
    calibrate(calibrate=np.ones((3, 3, 4, 5)))
    for name in ("1.bin", "mine.bin"):
        Path("c.yaml.calibration/0_f32", name).write_bytes(b"the user's own")
    calibrate(calibrate=None)
    assert sorted(os.listdir("c.yaml.calibration/0_f32")) == ["1.bin", "mine.bin"]


def test_stale_sample_archive_is_deleted():
    compile_model(SINGLE, "ax650", calibrate=np.ones((2, 3, 4, 5))).save_vendor_config("c.json", "out.onnx")
    assert list(Path().glob("*.tar"))
    compile_model(SINGLE, "ax650").save_vendor_config("c.json", "out.onnx")
    assert not list(Path().glob("*.tar"))


def test_checksum_list_cannot_delete_other_files():
    calibrate(calibrate=np.ones((1, 3, 4, 5)))
    checksums = Path("c.yaml.files.sha256")
    Path("c.yaml.calibration/0_f32/0.bin").rename("mine.bin")
    checksums.write_text(checksums.read_text().replace("0_f32/0.bin", "../mine.bin"))
    calibrate(calibrate=None)
    assert Path("mine.bin").exists()
