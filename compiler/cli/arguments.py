"""Options that several commands share."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from compiler.cli.parsing import create_named_parser, parse_named_shape, parse_named_size, parse_names, parse_numbers
from compiler.files.rules import load_rules
from compiler.options import Options

_PER_TENSOR_OPTIONS = (
    "input_shapes",
    "dims",
    "input_values",
    "input_type",
    "input_format",
    "mean",
    "std",
    "resize_from",
    "image_fit",
    "output_format",
    "rename",
)


def add_output_modes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON instead of the summary")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors and failures")


def add_variant(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="the device, if the target has several")
    parser.add_argument("--sdk", help="the vendor's SDK version")


def add_input_shapes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--input-shape",
        dest="input_shapes",
        type=parse_named_shape,
        action="append",
        metavar="NAME=1x3x224x224",
        help="fix a dynamic input; the name may be left out if there is one input",
    )


def add_preparation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model interface")
    add_input_shapes(group)
    group.add_argument(
        "--dim",
        dest="dims",
        type=parse_named_size,
        action="append",
        metavar="NAME=SIZE",
        help="fix a symbolic dimension, such as sequence_length, in every input",
    )
    group.add_argument(
        "--input-value",
        dest="input_values",
        type=create_named_parser(),
        action="append",
        metavar="NAME=VALUE",
        help="replace an input by a constant: one number for every element, or a comma-separated list",
    )
    group.add_argument(
        "--input-type",
        type=create_named_parser(),
        action="append",
        metavar="NAME=int32",
        help="change an input to int32, int64 or float32; without NAME, every integer or every float input",
    )
    group.add_argument("--inputs", action="append", metavar="A,B", help="start at these tensors, or before these nodes")
    group.add_argument("--outputs", action="append", metavar="A,B", help="end at these tensors, or after these nodes")
    group.add_argument("--cut-head", action="store_true", help="end a detector at its last Convs, before box decoding")
    group.add_argument(
        "--rename",
        type=create_named_parser(),
        action="append",
        metavar="OLD=NEW",
        help="rename an input or output; auto names the outputs of --cut-head by role and stride",
    )
    group.add_argument("--dequantize", action="store_true", help="convert a quantized model to a float model first")
    group = parser.add_argument_group("preprocessing", "Each takes VALUE for every image, or NAME=VALUE for one.")
    for option, metavar, text in [
        ("--input-format", "uint8:nhwc:bgr", "the image input's type, layout and color space; or nv12, or nv12-full"),
        ("--mean", "A,B,C", "subtract this in the model: in pixel units, in the model's channel order"),
        ("--std", "A,B,C", "then divide by this"),
        ("--resize-from", "HxW", "take images of this size and resize them, antialiased; or HxW:bicubic"),
        ("--image-fit", "letterbox", "fit image files to the input by stretch (default), letterbox or center-crop"),
        ("--output-format", "nhwc", "transpose 4-D outputs to channels-last"),
    ]:
        parse_value = create_named_parser(parse_numbers if option in ("--mean", "--std") else str)
        group.add_argument(option, type=parse_value, action="append", metavar=metavar, help=text)


def add_rules(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--rules",
        dest="rule_files",
        type=Path,
        action="append",
        metavar="FILE.py",
        help="run this file and use its rules too",
    )


def add_rewriting(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rewriting")
    add_rules(group)
    group.add_argument("--skip", type=parse_names, action="extend", metavar="NAME", help="disable a pass or rule")
    group.add_argument(
        "--keep-on-host", action="append", metavar="NODE", help="run a node on the host, without rewriting it"
    )
    group.add_argument("--approximate", action="store_true", help="allow rules that change the function slightly")
    group.add_argument("--simplify", action="store_true", help="run onnxsim first")


def add_vendor_tool(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the vendor's tool")
    group.add_argument(
        "--toolchain", type=Path, metavar="DIR", help="find the tool in DIR or DIR/bin instead of on PATH"
    )
    group.add_argument("--timeout", type=float, metavar="SECONDS", help="the limit for each of its runs (default 7200)")
    group.add_argument(
        "--cache-dir", type=Path, metavar="DIR", help="cache its results here, and not in ~/.cache/npufit"
    )
    group.add_argument("--no-cache", dest="cache", action="store_false", help="neither read nor write the cache")
    return group


def get_tool_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `build_model` that the options of `add_vendor_tool` set."""
    settings = {"toolchain": parsed.toolchain, "timeout": parsed.timeout, "cache": parsed.cache and parsed.cache_dir}
    return {name: value for name, value in settings.items() if value is not None}


def collect_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `Options` that `parsed` sets."""
    options = {
        field.name: value for field in fields(Options) if (value := getattr(parsed, field.name, None)) is not None
    }
    options |= {name: dict(options.get(name, ())) for name in _PER_TENSOR_OPTIONS}
    return options | {"rules": [rule for file in get_rule_files(parsed) for rule in load_rules(file)]}


def get_rule_files(parsed: argparse.Namespace) -> list[str]:
    return [str(path) for path in getattr(parsed, "rule_files", None) or ()]
