import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from compiler import compile_model
from compiler.testing import parse

ROOT = Path(__file__).parents[2]


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()[-1]


def evaluate_after_command(arguments, expression):
    """Return `expression` as printed after the entry point has run with `arguments`."""
    return run_script(f"""
import sys
from compiler.cli import npufit_command
sys.argv[1:] = {arguments}
try:
    npufit_command()
except SystemExit as exit:
    print(exit.code, {expression})""")


def test_compile_command_imports_only_what_it_uses(tmp_path):
    unused = {"networkx", "numpy.random", "onnxruntime", "PIL", "rich", "sympy", "targets.horizon", "yaml"}
    line = ["compile", "examples/windowed_transformer.onnx", "-t", "tidl", "--no-verify", "-o", str(tmp_path / "o")]
    assert evaluate_after_command(line, f"sys.modules.keys() & {unused}") == "0 set()"


def test_symbolic_arithmetic_works_in_the_command():
    expression = "(sys.modules['onnx_ir'].SymbolicDim('n') * 2 + 1).evaluate({'n': 3})"
    assert evaluate_after_command(["--version"], expression) == "0 7"


def test_library_import_does_not_replace_sympy():
    script = "from compiler import *; import compiler.cli, onnx_ir, sympy; print(onnx_ir._core.sympy is sympy)"
    assert run_script(script) == "True"


@pytest.mark.parametrize(
    ("line", "expected_status"),
    [
        ("passes", 0),
        ("targets tidl", 0),
        ("--help", 0),
        ("compile examples/windowed_transformer.onnx -t onnx --no-verify -o {directory}/out.onnx", 0),
        ("check absent.onnx", 2),
    ],
)
def test_closed_pipe_keeps_the_exit_status(tmp_path, line, expected_status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "compiler", *line.format(directory=tmp_path).split()]
    stderr = write_end if expected_status else subprocess.PIPE
    process = subprocess.run(command, cwd=ROOT, stdout=write_end, stderr=stderr)
    os.close(write_end)
    errors = [line for line in (process.stderr or b"").splitlines() if not line.startswith(b"[")]  # omit progress
    assert (process.returncode, errors) == (expected_status, [])


def test_garbage_collector_threshold_is_restored():
    expected = gc.get_threshold()
    compile_model(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), verify=False)
    assert gc.get_threshold() == expected
