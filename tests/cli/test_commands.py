import json
import runpy
from pathlib import Path

import onnx
import pytest

from compiler.cli.parsing import parse_named_shape
from compiler.testing import parse

EXAMPLES = Path(__file__).parents[2] / "examples"
KEEP = "--keep-on-host odd"
RULES = """
from patterns import rule, x
from patterns.ops import Sin

@rule(Sin(x))
def my_sine(op, x):
    return {}
"""


def get_dims(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_example_model_equals_the_output_of_its_script():
    shipped = (EXAMPLES / "windowed_transformer.onnx").read_bytes()
    assert runpy.run_path(str(EXAMPLES / "windowed_transformer.py"))["build_model"]().SerializeToString() == shipped
    assert len(shipped) < 1e6


def test_example_is_fully_offloaded_on_tidl(npufit):
    status, out, _ = npufit(
        "compile -t TDA4VM -o new/directory/out.onnx --require-offload", str(EXAMPLES / "windowed_transformer.onnx")
    )
    assert status == 0
    assert all(word in out for word in ("Verified", "fuse_layer_norm x18", "fuse_patch_merging"))
    assert len(out.splitlines()) < 25
    onnx.checker.check_model("new/directory/out.onnx", full_check=True)


def test_commas_separate_the_nodes_to_keep_on_the_host(npufit):
    assert "Did you mean odd" in npufit("compile model.onnx -t custom.toml -o out.onnx --keep-on-host odd,od").err


def test_summary_gives_reason_and_suggested_fix_per_host_node(npufit):
    out = npufit(f"compile model.onnx -t custom.toml -o out.onnx {KEEP}").out
    assert "Hardmax odd: kept on the host" in out
    assert "Remove it from --keep-on-host" in out
    assert "batch size of image" in out


def test_summary_names_the_parts_if_the_vendor_cannot_load_the_flat_model(npufit):
    out = npufit(
        "compile model.onnx -t ax620 -o out.onnx --outputs odd --input-shape 1x3x256x256 --split parts", *KEEP.split()
    ).out
    (part,) = Path("parts").glob("*npu.onnx")
    assert f"Give it only {part.name}" in out


def test_the_summary_of_many_host_nodes_stays_short(npufit):
    body = " ".join(f"[n{i}] t{i + 1} = LpNormalization<p = 1, axis = 0>(t{i})" for i in range(200))
    onnx.save(parse(f"g (float[2] t0) => (float[2] t200) {{ {body} }}"), "model.onnx")
    assert len(npufit("check model.onnx -t custom.toml").out) < 600
    assert "n199" in npufit("check model.onnx -t custom.toml --verbose").out


def test_require_offload_fails_with_status_1_and_writes_nothing(npufit):
    status, _, err = npufit(f"compile model.onnx -t custom.toml -o out.onnx {KEEP} --require-offload")
    assert (status, "Hardmax odd" in err, Path("out.onnx").exists()) == (1, True, False)


def test_compilation_is_deterministic_even_in_place(npufit):
    npufit("compile model.onnx -t tidl -o out.onnx")
    npufit("compile model.onnx -t tidl -o model.onnx")
    assert Path("out.onnx").read_bytes() == Path("model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("1x3x8x8", ""),
        ("1,3,8,8", ""),
        ("(1, 3, 8, 8)", ""),
        ("x=1X3X8X8", "x"),
        ("x:1x3x8x8", "x"),
        ("x[1,3,8,8]", "x"),
        ("serving/input:0=1,3,8,8", "serving/input:0"),
        ("input:0:1x3x8x8", "input:0"),
        ("a=b=[1, 3, 8, 8]", "a=b"),
    ],
)
def test_shape_notations_are_parsed(text, name):
    assert parse_named_shape(text) == (name, (1, 3, 8, 8))


def test_option_notations_are_parsed(npufit):
    npufit("compile model.onnx -t onnx -o a.onnx --input-shape 2x3x8x8 --input-format uint8:nhwc --mean=-1,2,3")
    npufit("compile --Input_Shape 2 3 8 8 --mean -1 2 3 model.onnx -t ONNX -o b.onnx --input_format NHWC,UINT8")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    assert get_dims(onnx.load("a.onnx").graph.input[0]) == [2, 8, 8, 3]


def test_reports_and_dumps_are_written(npufit):
    out = npufit("compile model.onnx -t tidl -o o.onnx --report r.JSON --report r.html --dump-passes d --timings").out
    assert json.loads(Path("r.JSON").read_text())["target"] == "tidl"
    assert "<title>model.onnx for tidl</title>" in Path("r.html").read_text()
    assert Path("d/00-normalise.onnx").exists()
    assert "legalize" in out


def test_check_reports_the_unmodified_model(npufit):
    assert "Hardmax odd: Hardmax is not supported" in npufit("check model.onnx -t custom.toml").out


def test_check_compares_targets(npufit):
    rows = npufit("check model.onnx -t custom.toml,bayes-e -t ax620").out.splitlines()
    assert [row.split()[0] for row in rows if " -> " in row and not row.startswith(" ")][:3] == [
        "custom",
        "bayes-e",
        "ax620",
    ]


def test_why_shows_the_constraint_and_the_lowering(npufit):
    text = "g (float[1, 1, 9, 9] x) => (float[1, 1, 5, 5] y) { [pool] y = MaxPool<kernel_shape = [5, 5]>(x) }"
    onnx.save(parse(text), "model.onnx")
    out = npufit("check model.onnx --why pool -t", str(EXAMPLES / "my_chip.toml")).out
    assert "fails  kernel_shape is (5, 5), must be at most 3" in out
    assert "the result is supported" in out
    assert "After compilation, it is supported as MaxPool, MaxPool" in out


def test_verify_distinguishes_equal_and_different_models(npufit):
    for name, op in {"a": "Relu", "b": "Abs"}.items():
        onnx.save(parse(f"g (float[9] x) => (float[9] y) {{ y = {op}(x) }}"), f"{name}.onnx")
    assert [npufit(f"verify a.onnx {other}.onnx").status for other in "ab"] == [0, 1]


def test_targets_and_passes_are_listed(npufit):
    assert "bayes-e" in npufit("targets").out
    assert "Conv" in npufit("targets custom.toml").out
    assert "fuse_softplus_by_hand" in npufit("passes --rules", str(EXAMPLES / "my_rules.py")).out


def test_escape_sequences_in_names_are_escaped(npufit):
    model = onnx.load("model.onnx")
    model.graph.node[1].name = "\x1b[2J[bold]odd"
    onnx.save(model, "model.onnx")
    assert "\\x1b[2J[bold]odd" in npufit("check model.onnx -t custom.toml").out


def test_a_rule_from_a_file_fires(npufit):
    Path("mine.py").write_text(RULES.format("op.Cos(x - 1.5707963)"))
    assert "User rules: my_sine x1" in npufit("compile model.onnx -t onnx -o out.onnx --rules mine.py").out


def test_rule_that_does_not_fire_reports_its_match_failure(npufit):
    out = npufit("compile model.onnx -t onnx -o out.onnx --rules", str(EXAMPLES / "my_rules.py")).out
    assert "fuse_softplus_by_hand did not fire: there is no Log" in out


def test_a_wrong_rule_is_named_and_nothing_is_written(npufit):
    Path("mine.py").write_text(RULES.format("op.Cos(x)"))
    status, _, err = npufit("compile model.onnx -t onnx -o out.onnx --rules mine.py")
    assert (status, "--skip my_sine" in err, Path("out.onnx").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RULES.format("op.Cosine(x)"), "mine.py, line 7: AttributeError: ONNX has no operator Cosine"),
        (RULES.format("(("), "mine.py, line 7"),
        (RULES.format("x").replace("op, x", "op, z"), "has no capture named z"),
        ("import absent_package", "mine.py, line 1: ModuleNotFoundError"),
        ("x = 1", "defines no rule"),
    ],
)
def test_rule_file_error_names_the_line(assert_rejected, source, cause):
    Path("mine.py").write_text(source)
    assert_rejected("compile model.onnx -t onnx -o out.onnx --rules mine.py", cause)
