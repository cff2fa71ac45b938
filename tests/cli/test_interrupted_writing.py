"""The outputs of an interrupted compilation are either all old or all new."""

import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

from compiler import InputError, compile_model, run_model
from compiler.cli import main
from compiler.files import writing
from compiler.testing import parse
from tests.small_models import build_model_from_text

IN_PLACE = "compile model.onnx -t onnx -o model.onnx --no-verify"
BUILD = (
    "compile v{0}.onnx -t bayes-e --no-verify -o b/net.onnx --split b/parts --keep-on-host h --report b/net.json "
    "--calibrate v{0}.npy --save-ranges b/ranges.npz --vendor-config b/net.yaml"
)
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32)
# Runs a command that sends itself a signal in place of one call of a function.
SIGNAL_SCRIPT = """
import itertools, os, pathlib, compiler.cli, compiler.files.writing, compiler.verification.sessions
compiler.files.writing._MAX_EMBEDDED_WEIGHT_BYTES = {limit}
original, counter = {function}, itertools.count()
{function} = lambda *a, **k: os.kill(os.getpid(), {number}) if next(counter) == {index} else original(*a, **k)
compiler.cli.npufit_command()"""


@pytest.fixture(params=["one file", "external weights"])
def before(request, npufit, monkeypatch):
    """The files of a model whose weights have the default name of the output's weights."""
    model = parse("g (float[1, 64] x) => (float[1, 64] y) <float k = {2}> { h = MatMul(x, w)  y = Mul(h, k) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx.data")
    if request.param == "external weights":
        monkeypatch.setattr(writing, "_MAX_EMBEDDED_WEIGHT_BYTES", 0)
    return read_files()


@pytest.fixture
def old_build(npufit):
    """The files after building version 1 of a model. Version 2 has larger weights and fewer samples."""
    for version, channel_count in ((1, 8), (2, 32)):
        shapes = {"v": (channel_count, 4, 3, 3), "w": (4, channel_count, 3, 3)}
        onnx.save(build_model_from_text("a = Conv(x, v); h = Sign(a); y = Conv(h, w)", **shapes), f"v{version}.onnx")
        np.save(f"v{version}.npy", np.random.default_rng(version).standard_normal((4 - version, 4, 12, 12)))
    assert npufit(BUILD.format(1)).status == 0
    return read_files()


@pytest.fixture(autouse=True)
def enable_keyboard_interrupt():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def read_files():
    return {path.as_posix(): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextmanager
def limit_file_size(byte_count):
    """Make a write past `byte_count` fail part-way, as it does on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@contextmanager
def call_before_renames(callback):
    original = Path.replace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", lambda *arguments: (callback(), original(*arguments))[1])
        yield


def run_with_signal(line, number, function="pathlib.Path.replace", index=0):
    limit = writing._MAX_EMBEDDED_WEIGHT_BYTES
    script = SIGNAL_SCRIPT.format(limit=limit, number=int(number), function=function, index=index)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run([sys.executable, "-c", script, *line.split()], env=environment).returncode


def test_output_may_replace_input(npufit, before):
    Path("model.onnx").chmod(0o600)
    assert npufit(IN_PLACE).status == 0
    assert (onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[0]) == 2 * WEIGHTS).all()
    assert read_files()["model.onnx.data"] == before["model.onnx.data"]
    assert Path("model.onnx").stat().st_mode & 0o777 == 0o600


def test_recompiling_writes_identical_files(npufit, before):
    assert "Verified" in npufit("compile model.onnx -t onnx -o out.onnx").out
    expected = read_files()
    assert npufit("compile model.onnx -t onnx -o out.onnx").status == 0
    assert read_files() == expected


def test_full_disk_keeps_the_input(assert_rejected, before):
    with limit_file_size(4096):
        assert_rejected(IN_PLACE, "cannot write model.onnx")


def test_full_disk_at_the_model_keeps_every_old_output(assert_rejected, old_build):
    with limit_file_size(8000):  # each part fits, and the flat model does not
        assert_rejected(BUILD.format(2).replace("--report b/net.json", ""), "cannot write b/net.onnx")


def test_full_disk_leaves_no_new_directory(assert_rejected, old_build):
    with limit_file_size(8000):
        assert_rejected(BUILD.format(2).replace(" b/", " new/build/"), "cannot write new/build/")


def test_read_only_directory_is_rejected(assert_rejected, before, monkeypatch):
    if os.geteuid() == 0:  # permissions do not apply to root
        monkeypatch.setattr(os, "access", lambda *_: False)
    Path().chmod(0o555)
    try:
        assert_rejected(IN_PLACE, "no permission to write")
    finally:
        Path().chmod(0o755)


@pytest.mark.parametrize("failure", ["interrupt", "error", "error without hard links"])
def test_failure_at_any_rename_is_rolled_back(npufit, old_build, monkeypatch, failure):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def fail_at_index():
        countdown[0] -= 1
        if countdown[0] == -1:
            signal.raise_signal(signal.SIGINT) if failure == "interrupt" else fail()

    if failure == "error without hard links":
        monkeypatch.setattr(os, "link", fail)
    for index in range(100):
        countdown = [index]
        with call_before_renames(fail_at_index):
            status = npufit(BUILD.format(2)).status
        if status == 0:
            break
        assert status == (130 if failure == "interrupt" else 2)
        assert read_files() == old_build
    assert 10 < index < 99


def test_old_and_new_outputs_never_coexist(npufit, old_build):
    states = []  # what SIGKILL would leave at each step of the commit
    with call_before_renames(lambda: states.append(read_files())):
        assert npufit(BUILD.format(2)).status == 0
    new_build = read_files()
    for state in states:
        visible = {(name, content) for name, content in state.items() if ".npufit-" not in name}
        assert visible <= old_build.items() or visible <= new_build.items()
        assert "b/net.onnx" in state


def test_model_never_precedes_its_weights(npufit, before):
    with call_before_renames(lambda: onnx.load("model.onnx")):
        assert npufit(f"{IN_PLACE} --report r.json").status == 0


def test_keyboard_interrupt_keeps_the_input(npufit, before):
    with call_before_renames(lambda: signal.raise_signal(signal.SIGINT)):
        assert npufit(IN_PLACE) == (130, "", "interrupted\n")
    assert read_files() == before


def test_sigterm_leaves_no_temporary_file(before):
    assert run_with_signal(IN_PLACE, signal.SIGTERM, "compiler.files.transaction.Transaction.commit") == 130
    assert read_files() == before


def test_next_run_deletes_what_sigkill_left(npufit, before):
    assert run_with_signal(IN_PLACE, signal.SIGKILL) == -signal.SIGKILL
    assert before.items() < read_files().items()
    assert all(name.startswith(".npufit-") for name in read_files().keys() - before.keys())
    assert npufit(IN_PLACE).status == 0
    assert not list(Path().glob(".npufit-*"))


@pytest.mark.parametrize("before", ["external weights"], indirect=True)
def test_next_run_deletes_the_weights_that_sigkill_left_in_tmpdir(npufit, before, monkeypatch):
    Path("tmp/npufit-checkout").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    line = "compile model.onnx -t onnx -o out.onnx"
    assert run_with_signal(line, signal.SIGKILL, "compiler.verification.sessions.Session") == -signal.SIGKILL
    assert len(list(Path("tmp").glob("npufit-*/model.data"))) == 1
    assert npufit(line).status == 0
    assert [path.name for path in Path("tmp").glob("npufit-*")] == ["npufit-checkout"]


def test_concurrent_run_keeps_live_staging_directories(npufit):
    def run_other_command():
        script = "from compiler.cli import npufit_command; npufit_command()"
        command = [
            sys.executable,
            "-c",
            script,
            *["compile", "model.onnx", "-t", "onnx", "--no-verify", "-o", "other.onnx"],
        ]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, check=True)

    with call_before_renames(run_other_command):
        assert main(["compile", "model.onnx", "-t", "onnx", "--no-verify", "-o", "out.onnx"]) == 0
    assert Path("out.onnx").read_bytes() == Path("other.onnx").read_bytes()


@pytest.mark.parametrize("before", ["external weights"], indirect=True)
def test_weights_of_a_part_are_never_overwritten(before):
    compile_model("model.onnx", "onnx").split("parts")
    (old_weights,) = Path("parts").glob("*.data")
    expected = old_weights.read_bytes()
    compile_model("model.onnx", "onnx", outputs="h").split("parts")
    assert old_weights.read_bytes() == expected
    np.testing.assert_array_equal(run_model("parts", np.eye(1, 64)).outputs["h"], WEIGHTS[:1])

    (new_weights,) = set(Path("parts").glob("*.data")) - {old_weights}
    new_weights.write_bytes(expected)
    with pytest.raises(InputError, match=r"\.1\.data does not match its SHA-256"):
        run_model("parts")
