import pickle
import tracemalloc

import numpy as np
import onnx
import pytest

from compiler import InputError, Options, compile_model
from compiler.cli import main
from compiler.files.reading import read_model
from compiler.quantization.calibration.ranges import measure_ranges, read_ranges, write_ranges
from compiler.quantization.calibration.samples import read_samples
from compiler.testing import parse

STACK = np.random.default_rng(0).standard_normal((6, 3, 4, 5), np.float32)
PAIR = read_model(parse("g (float[1, 2] a, int32[1, 2] b) => (float[1, 2] y) { c = Cast<to=1>(b) y = Add(a, c) }"))


def build_relu(shape="1, 3, 4, 5"):
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")


def open_samples(data, model=None):
    return read_samples(model or read_model(build_relu()), Options(calibrate=data))


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, STACK),
        lambda file: np.save(file, STACK[:, None]),
        lambda file: np.save(file, np.asfortranarray(STACK)),
        lambda file: np.save(file, STACK.astype(">f8")),
        lambda file: np.savez(file, STACK),
        lambda file: np.savez_compressed(file, x=STACK, labels=np.arange(6)),
    ],
)
def test_stack_file_formats(tmp_path, save):
    with (tmp_path / "data").open("wb") as file:
        save(file)
    read = open_samples(tmp_path / "data")
    np.testing.assert_array_equal(np.concatenate([feeds["x"] for feeds in read]), STACK, strict=True)
    np.testing.assert_array_equal(np.concatenate([feeds["x"] for feeds in read.select_evenly(2)]), STACK[::3])


def test_a_fixed_batch_takes_several_samples_at_once():
    assert [feeds["x"].shape for feeds in open_samples(STACK, read_model(build_relu("2, 3, 4, 5")))] == [
        (2, 3, 4, 5)
    ] * 3


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: np.save(file, STACK.transpose(0, 2, 3, 1)), r"needs a stack of \[N, 3, 4, 5\]. Transpose"),
        (lambda file: np.save(file, STACK[:0]), "no samples"),
        (lambda file: np.save(file, STACK * np.nan), "not finite float32"),
        (lambda file: np.save(file, STACK.astype(str)), "takes float32"),
        (lambda file: np.save(file, np.array([{}])), "pickled"),
        (lambda file: np.savez(file, x=np.array([{}])), "pickled"),
        (lambda file: pickle.dump(STACK, file), "pickle"),
        (lambda file: np.savez(file, image=STACK), "unknown input 'image'"),
        (lambda file: (np.save(file, STACK), file.truncate(500)), "truncated"),
        (lambda file: (np.savez(file, x=STACK), file.truncate(500)), "truncated"),
        (lambda file: None, "no NumPy array"),
    ],
)
def test_invalid_sample_files_are_rejected(tmp_path, save, message):
    with (tmp_path / "data").open("wb") as file:
        save(file)
    with pytest.raises(InputError, match=message):
        list(open_samples(tmp_path / "data"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 2)), "inputs a, b"),
        ({"a": np.zeros((3, 2))}, "no samples for input b"),
        ({"a": np.zeros((3, 2)), "b": np.zeros((2, 2), int)}, "3 for a, 2 for b"),
        ({"a": np.zeros((3, 2)), "b": np.full((3, 2), 1 << 40)}, "not finite int32"),
    ],
)
def test_invalid_samples_for_two_inputs_are_rejected(data, message):
    with pytest.raises(InputError, match=message):
        list(open_samples(data, PAIR))


def test_memory_does_not_grow_with_the_samples(tmp_path):
    model = read_model(build_relu("1, 3, 64, 64"))
    np.savez_compressed(tmp_path / "many.npz", x=np.zeros((200, 3, 64, 64), np.float32))
    measure_ranges(model, open_samples(np.zeros((1, 3, 64, 64)), model), lambda step: None)  # for the imports
    tracemalloc.start()
    measure_ranges(model, open_samples(tmp_path / "many.npz", model), lambda step: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 3 * 64 * 64 * 4


def test_ranges_are_measured_saved_and_read_back(tmp_path):
    model, steps = read_model(build_relu()), []
    ranges = measure_ranges(model, open_samples(STACK), steps.append)
    np.testing.assert_array_equal(ranges["x"], [STACK.min((0, 2, 3)), STACK.max((0, 2, 3))])
    assert steps[-1].endswith("6 of 6")
    write_ranges(ranges, tmp_path / "r.npz")
    np.testing.assert_equal(read_ranges(tmp_path / "r.npz", model), ranges)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x:min": 0}, "lacks the key x:max"),
        ({"x:min": 2, "x:max": 1}, "above"),
        ({"x:min": [0, 0], "x:max": 1}, "3 channels"),
        ({"x:min": 0, "x:max": np.inf}, "finite"),
        ({"z:min": 0, "z:max": 1}, "no range for any tensor"),
        ({"x:min": 0, "x:max": 1, "format_version": 2}, "version 2"),
    ],
)
def test_bad_ranges(tmp_path, arrays, message):
    np.savez(tmp_path / "r.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_ranges(tmp_path / "r.npz", read_model(build_relu()))


def test_saved_ranges_give_the_same_simulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_relu(), "m.onnx")
    np.save("s.npy", STACK)
    command = "compile m.onnx -t ax650 -o out.onnx "
    assert main((command + "--simulate none.onnx").split()) == 2
    assert not (tmp_path / "out.onnx").exists()
    assert main((command + "--calibrate s.npy --save-ranges r.npz --simulate a.onnx").split()) == 0
    assert main((command + "--ranges r.npz --simulate b.onnx").split()) == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_list_of_feeds_is_a_stack():
    np.testing.assert_array_equal([feeds["x"][0] for feeds in open_samples([{"x": one[None]} for one in STACK])], STACK)


def test_a_sample_that_the_model_cannot_run_is_a_bad_input():
    lookup = parse("g (int64[1] id) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, id) }")
    with pytest.raises(InputError, match="does not run on sample 2"):
        compile_model(lookup, "onnx", calibrate=np.array([[1], [7]]))
