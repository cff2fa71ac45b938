import argparse
import json
from pathlib import Path

import pytest

from compiler.cli.config import add_config, read_config

BASE = 'model = "model.onnx"\ntarget = "onnx"\noutput = "out.onnx"\n'


def get_recorded_options(npufit, config_text, arguments=""):
    Path("ci.toml").write_text(BASE + config_text)
    status, out, err = npufit(f"compile --config ci.toml --json {arguments}")
    assert status == 0, err
    return json.loads(out)["options"]


def test_config_gives_the_same_model_as_the_command_line(npufit):
    get_recorded_options(
        npufit,
        'version = 1\ninput_format = "uint8:nhwc"\nMean = [-1, 2, 3.5]\nstd = 2\nskip = ["fuse", "fold-weights"]\n'
        "[input-shape]\nimage = [2, 3, 8, 8]\n",
    )
    options = "--input-format uint8:nhwc --mean=-1,2,3.5 --std 2 --skip fuse,fold-weights --input-shape image=2x3x8x8"
    npufit(f"compile model.onnx -t onnx -o expected.onnx {options}")
    assert Path("out.onnx").read_bytes() == Path("expected.onnx").read_bytes()


def test_command_line_replaces_values_lists_and_flags(npufit):
    config = 'opset = 13\nskip = ["fuse"]\napproximate = true\nverify = false\n'
    keys = "opset", "skip", "approximate", "verify"
    assert list(map(get_recorded_options(npufit, config).get, keys)) == [13, ["fuse"], True, False]
    overridden = get_recorded_options(npufit, config, "--opset 17 --skip simplify --no-approximate --verify")
    assert list(map(overridden.get, keys)) == [17, ["simplify"], False, True]


def test_paths_are_relative_to_the_config_file_and_arguments_to_the_working_directory(npufit):
    Path("ci").mkdir()
    Path("ci/rules.py").write_text("from passes import fuse_gelu")
    Path("ci/a.toml").write_text(
        'model = "../model.onnx"\ntarget = "../custom.toml"\noutput = "a.onnx"\nrules = "rules.py"\nreport = ["a.json"]'
    )
    assert npufit("compile --config ci/a.toml").status == 0
    assert npufit("compile -o b.onnx --config=ci/a.toml").status == 0
    assert all(Path(name).is_file() for name in ("ci/a.onnx", "ci/a.json", "b.onnx"))


def test_one_file_serves_several_commands(npufit):
    Path("ci.toml").write_text(BASE + '[check]\ntarget = "custom.toml"\nwhy = "odd"\n')
    assert "Before compilation, on custom" in npufit("check --config ci.toml").out
    assert npufit("compile --config ci.toml").out.startswith("onnx")


def test_a_new_option_is_a_config_key(tmp_path):
    parser = argparse.ArgumentParser()
    add_config(parser)
    parser.add_argument("--cache-directory", type=Path)
    parser.add_argument("--size", action="append")
    (tmp_path / "a.toml").write_text('cache_directory = "cache"\nsize = { input.1 = 3 }')
    values = read_config(tmp_path / "a.toml", "new", {"new": parser}).values
    assert vars(values) == {"cache_directory": tmp_path / "cache", "size": ["input.1=3"]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("require-ofload = true", "line 4: require-ofload: require-ofload is not an option. Did you mean require-off"),
        ("version = 2", "line 4: version: this npufit reads version 1"),
        ('approximate = "yes"', "line 4: approximate: must be true or false"),
        ('opset = "new"', "line 4: opset: invalid int value"),
        ("opset = true", "line 4: opset: must be a number"),
        ('device = ["a", "b"]', "line 4: device: takes one value"),
        ('input-shape = "large"', "line 4: input-shape: 'large' is not a shape"),
        ('report = "r.pdf"', "line 4: report: unknown report format"),
        ("verify = true\nno-verify = true", "line 5: no-verify: sets the same option as verify"),
        ("cut-head = true\ncut_head = false", "line 5: cut_head: sets the same option as cut-head"),
        ('config = "other.toml"', "line 4: config"),
        ("[check]\nopset = 11", "line 5: check.opset: opset is not an option of check"),
        ("opset 11", "at line 4"),
        ("accuracy = 99", "got 99 (see ci.toml, line 4: accuracy)"),
        ('keep-on-host = ["od"]', "Did you mean odd? (see ci.toml, line 4: keep-on-host)"),
        ('split = "ci.toml"', "ci.toml"),
    ],
)
def test_invalid_config_names_the_line_and_the_cause(assert_rejected, line, cause):
    Path("ci.toml").write_text(BASE + line)
    assert_rejected("compile --config ci.toml", cause)


@pytest.mark.parametrize("target", ["tild", "tidl."])
def test_unknown_target_names_the_line(assert_rejected, target):
    Path("ci.toml").write_text(BASE.replace('"onnx"', f'"{target}"'))
    assert_rejected("compile --config ci.toml", "ci.toml, line 2: target)")


def test_config_is_never_overwritten(assert_rejected):
    Path("ci.toml").write_text(BASE)
    assert_rejected("compile --config ci.toml -o ci.toml", "both the config and the output")


def test_missing_config_and_missing_required_option_are_rejected(assert_rejected):
    assert_rejected("compile --config absent.toml", "cannot read absent.toml")
    Path("ci.toml").write_text('target = "onnx"')
    assert_rejected("compile model.onnx --config ci.toml", "required: -o")
