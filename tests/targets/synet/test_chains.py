import itertools
import json

import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model
from compiler.build.vendor_config import write_vendor_config
from compiler.quantization.simulation import simulate
from compiler.verification.sessions import create_session
from targets import find_target
from targets.synet import Activation, Convolution, Quantizer, merged_convolution

PARAMS = {2: [0.1], 3: [-1, 2], 4: np.linspace(0, 0.5, 8), 5: [0.7], 6: [3, 1 / 6], 7: [20], 8: [0.3, 0.4], 9: [1]}


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def create_conv(in_channels, out_channels, kernel=1, **overrides):
    overrides = {
        "pads": (kernel // 2,) * 4,
        "bias": sample_normal(out_channels) / 4,
        "activation": Activation.RELU,
    } | overrides
    return Convolution(
        sample_normal(kernel, kernel, in_channels, out_channels) / (kernel * in_channels**0.5), **overrides
    )


def create_depthwise(channels, kernel=3, **overrides):
    return create_conv(1, channels, kernel, depthwise=True, **overrides)


@pytest.fixture
def compile_chain(build_chain_model):
    def build(*convolutions, size=8, also_output=(), **options):
        first = convolutions[0]
        shape = (1, first.weight.shape[3 if first.depthwise else 2], size, size)
        return compile_model(build_chain_model(convolutions, shape, also_output), "synet", **options)

    return build


def get_chain_indices(result):
    return [
        [int(name.removeprefix("conv")) for name in chain.convolutions] for chain in result.precision.merging.chains
    ]


@pytest.mark.parametrize(
    ("activation", "params"),
    [*((activation, PARAMS.get(activation, [])) for activation in Activation), (Activation.SWISH, [1.702])],
)
def test_each_activation_is_merged_and_written_to_the_config(compile_chain, tmp_path, activation, params):
    activation_options = {"activation": activation, "params": params}
    stages, x = (
        [
            create_conv(4, 8, **activation_options),
            create_depthwise(8, **activation_options),
            create_conv(8, 8, **activation_options),
        ],
        sample_normal(4, 4, 8, 8),
    )
    result = compile_chain(*stages, calibrate=x)
    assert [part.on_accelerator for part in result.partitions] == [True]
    assert {node.op_type for node in result.model.graph} <= find_target("synet").ops.keys()

    write_vendor_config(result, tmp_path / "chains.json", tmp_path / "model.onnx")
    config = json.loads((tmp_path / "chains.json").read_text())
    (chain,) = config["chains"]

    def read_array(location):
        size = location and np.prod(location["shape"])
        return location and np.fromfile(tmp_path / config["data"], "<f4", size, offset=location["offset"]).reshape(
            location["shape"]
        )

    for stage, written in zip(stages, chain["convolutions"], strict=True):
        assert len(written["parameters"]) == 22
        assert written["parameters"]["activation"] == activation
        np.testing.assert_array_equal(read_array(written["weight"]), stage.weight)
        np.testing.assert_allclose(read_array(written["params"]) if len(params) else [], params, rtol=1e-6)
    expected = merged_convolution(
        x[:1].transpose(0, 2, 3, 1), stages, [read_array(location) for location in chain["stats"]]
    )
    actual = create_session(simulate(result)).run({"t0": x[:1]})["t3"].transpose(0, 2, 3, 1)
    assert np.mean(np.abs(actual - expected) > 1e-5) < 0.02


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([create_conv(4, 8, 3, stride=2), create_depthwise(8, 7, stride=3)], [[0, 1]]),
        ([create_depthwise(8, stride=2, pads=(0, 0, 1, 1)), create_conv(8, 4)], [[0, 1]]),
        ([create_conv(4, 8), create_depthwise(8), create_conv(8, 4, 3)], [[0, 1]]),
        ([create_conv(4, 8), create_depthwise(8), create_conv(8, 4, stride=2)], [[0, 1]]),
        ([create_conv(4, 8, 5), create_depthwise(8), create_conv(8, 4)], [[1, 2]]),
        ([create_conv(4, 8, pads=(1, 1, 1, 1)), create_depthwise(8), create_conv(8, 4)], [[1, 2]]),
        ([create_conv(4, 8), create_depthwise(8, 9)], []),
        ([create_conv(4, 8), create_depthwise(8, stride=4)], []),
        ([create_conv(4, 8), create_depthwise(8, pads=(2, 2, 2, 2))], []),
        ([create_conv(4, 8), create_depthwise(8, stride=2, pads=(0, 0, 0, 0))], []),
        ([create_conv(4, 8), create_depthwise(8, stride=2, pads=(1, 1, 0, 0))], [[0, 1]]),
        ([create_conv(4, 1), create_depthwise(1), create_conv(1, 4)], []),
    ],
)
def test_kernel_constraints_determine_the_chains(compile_chain, stages, expected):
    assert get_chain_indices(compile_chain(*stages)) == expected


def test_intermediate_tensor_with_another_consumer_ends_a_chain(compile_chain):
    stages = create_conv(4, 8), create_depthwise(8), create_conv(8, 4)
    assert get_chain_indices(compile_chain(*stages, also_output=["t1"])) == [[1, 2]]
    assert get_chain_indices(compile_chain(*stages, also_output=["c1"])) == [[0, 1]]


def test_miscompiled_chain_that_synet_would_merge_gets_a_warning(compile_chain):
    notes = compile_chain(create_conv(4, 8), create_depthwise(8, stride=2, pads=(0, 0, 0, 0))).report.notes
    assert any("conv0 + conv1" in note and "incorrectly" in note for note in notes)


def test_optimal_selection_saves_more_than_greedy_selection(compile_chain):
    result = compile_chain(
        create_conv(4, 8),
        create_depthwise(8),
        create_conv(8, 6),
        create_depthwise(6, stride=2),
        create_conv(6, 64),
        create_depthwise(64),
    )
    merging = result.precision.merging
    assert get_chain_indices(result) == [[0, 1, 2], [4, 5]]
    assert merging.bytes_saved == 2 * 4 * (8 * 64 + 8 * 64 + 64 * 16)
    assert merging.bytes_saved_by_vendor == 2 * 4 * (8 * 64 + 8 * 64 + 6 * 16)


def test_differences_from_synet_are_reported(compile_chain):
    merging = compile_chain(create_conv(520, 8), create_depthwise(8), create_conv(8, 4), size=4).precision.merging
    assert merging.bytes_saved == 2 * merging.bytes_saved_by_vendor
    assert merging.differences == [
        "Synet would not merge conv0 + conv1 + conv2: it has more than 512 input channels.",
        "Synet would merge conv1 + conv2 instead.",
    ]


@pytest.mark.parametrize("seed", range(8))
def test_selection_matches_exhaustive_search(compile_chain, seed):
    rng, stages, widths = np.random.default_rng(seed), [], [4]
    stage_types = "".join("CD"[(i + (rng.random() < 0.15)) % 2] for i in range(8))
    for stage_type in stage_types:
        widths.append(widths[-1] if stage_type == "D" else int(rng.integers(2, 30)))
        stages.append(create_depthwise(widths[-1]) if stage_type == "D" else create_conv(*widths[-2:]))

    def compute_saved_bytes(merge_flags):
        grouping = "".join(
            stage_type + " " * (not is_merged) for stage_type, is_merged in zip(stage_types, (*merge_flags, 0))
        )
        is_valid = set(grouping.split()) <= {"C", "D", "CD", "DC", "CDC"}
        return is_valid * 2 * 4 * 64 * np.dot(merge_flags, widths[1:-1])

    assert compile_chain(*stages).precision.merging.bytes_saved == max(
        map(compute_saved_bytes, itertools.product((0, 1), repeat=7))
    )


def test_dead_channel_ranges_are_adjusted_only_when_calibrated(compile_chain, tmp_path):
    stages = create_depthwise(8, bias=np.float32([-99, 0, 0, 0, 0, 0, 0, 0])), create_conv(8, 8)
    measured = compile_chain(*stages, calibrate=sample_normal(4, 8, 8, 8))
    low, high = measured.precision.ranges["t1"]
    assert high[0] == np.median(high[1:])

    np.savez(tmp_path / "r.npz", **{"t1:min": low, "t1:max": high * (np.arange(8) > 0)})
    given = compile_chain(*stages, calibrate=sample_normal(4, 8, 8, 8), ranges=tmp_path / "r.npz")
    assert Quantizer(given.precision.ranges["t1"]).is_dead[0]
    assert 1 - given.precision.accuracy.cosine > 10 * (1 - measured.precision.accuracy.cosine)


def test_missing_range_is_an_input_error(compile_chain, tmp_path):
    np.savez(tmp_path / "r.npz", **{"t0:min": -1, "t0:max": 1})
    with pytest.raises(InputError, match="t1:min and t1:max"):
        compile_chain(create_depthwise(8), create_conv(8, 8), ranges=tmp_path / "r.npz")


def test_all_zero_filter_outputs_its_bias():
    last = Convolution(np.zeros((1, 1, 4, 2), np.float32), np.float32([1, -2]))
    statistics = [np.full(size, end) for size in (4, 4, 2) for end in (-3, 3)]
    assert (merged_convolution(sample_normal(1, 3, 3, 4), [create_depthwise(4), last], statistics) == [1, -2]).all()


def test_reference_kernel_rejects_unsupported_chains():
    with pytest.raises(ValueError, match="CDC, CD or DC"):
        merged_convolution(sample_normal(1, 3, 3, 4), [create_conv(4, 4), create_conv(4, 4)], [np.ones(4)] * 6)


def test_every_block_of_mobilenet_v2_is_merged(zoo):
    result = compile_model(zoo("tv_mobilenet_v2.ts11"), "synet", verify=False)
    assert [chain.kind for chain in result.precision.merging.chains] == ["CDC"] * 17
    for node in result.to_proto().graph.node:
        if node.op_type == "Conv":
            assert {"strides", "dilations", "pads", "group"} <= {attribute.name for attribute in node.attribute}
    onnx.checker.check_model(result.to_proto())
