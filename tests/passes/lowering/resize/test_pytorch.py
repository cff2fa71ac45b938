"""`TorchResize` compared with recorded PyTorch outputs, and with PyTorch itself if it is installed."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from passes.lowering.resize.pytorch import TorchResize
from patterns import InputError
from patterns.semantics.runtime import Session

ROW = np.array([[0, 255, 0, 255, 10, 20, 200, 90]])


def build_random_case(seed, dtype):
    rng = np.random.default_rng(seed)
    shape, size = rng.integers(2, 50, (2, 2))
    scales = (size + rng.random(2) * 0.9 + 0.05) / shape if seed % 3 == 1 else (None, None)
    resize = TorchResize(tuple(size.tolist()), ("bicubic", "bilinear")[seed % 2], seed % 3 == 2, tuple(scales))
    return resize, rng.integers(0, 256, (1, 3, *shape)).astype(dtype)


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    tolerance = {"uint8": 0, "float16": 0.25, "float32": 255 * 2e-5, "float64": 1e-10}[actual.dtype.name]
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def test_outputs_match_recorded_pytorch_values():
    resize = TorchResize((1, 3))
    np.testing.assert_allclose(resize(ROW.astype(np.float64)), [[117.068481, 97.156485, 108.444017]], atol=2e-5)
    assert resize(ROW.astype(np.uint8)).tolist() == [[117, 97, 108]]
    assert np.round(resize.weights(1, 8)[1][0] * 2**16).tolist() == [21219, 26220, 17128, 4081, -1638, -1425, -48, 0]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_arrays_match_pytorch(dtype):
    torch = pytest.importorskip("torch")
    for seed in range(60):
        resize, image = build_random_case(seed, dtype)
        arguments = {"scale_factor": resize.scales} if resize.scales[0] else {"size": resize.size}
        expected = torch.nn.functional.interpolate(
            torch.from_numpy(image), mode=resize.mode, align_corners=resize.align_corners, antialias=True, **arguments
        )
        assert_close(resize(image), expected.numpy())


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_nodes_match_arrays(dtype, is_dynamic):
    for seed in range(3):
        resize, image = build_random_case(seed, dtype)
        model = ir.to_proto(resize.model([1, 3, "h", "w"] if is_dynamic else image.shape, dtype, opset=11))
        onnx.checker.check_model(model, full_check=True)
        assert model.opset_import[0].version == 11
        assert_close(Session(model.SerializeToString(), threads=1).run({"image": image})["resized"], resize(image))


def test_weights_match_arrays():
    resize, image = build_random_case(2, np.float64)
    rows, columns = resize.weights(*image.shape[2:])
    assert_close(rows @ image @ columns.T, resize(image))


@pytest.mark.parametrize("scale", [0.0, -2.0, float("nan")])
def test_non_positive_scale_is_ignored(scale):
    image = ROW.astype(np.float32)
    np.testing.assert_array_equal(TorchResize((1, 3), scales=(scale, scale))(image), TorchResize((1, 3))(image))


def test_axis_with_unchanged_size_is_copied_for_any_scale():
    image = np.where(ROW == 10, np.nan, ROW)
    np.testing.assert_array_equal(TorchResize((1, 8), scales=(1.0, 1.1))(image), image)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TorchResize((0, 3)), "positive height"),
        (lambda: TorchResize((2, 3), "nearest"), "bicubic or bilinear"),
        (lambda: TorchResize((2, 3))(ROW), "not int64"),
        (lambda: TorchResize((2, 3))(np.zeros((0, 4))), "at least one pixel"),
        (lambda: TorchResize((1, 3), scales=(None, 0.01))(ROW * 1.0), "less than one"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
