import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_stops_every_descendant_of_the_tool(install_tool, tmp_path, number):
    os.mkfifo("pipe")
    # The grandchild ignores catchable signals, and holds the pipe open for as long as it lives.
    install_tool("hb_mapper", f"(trap '' INT TERM; echo started; sleep 100; echo survived) > '{tmp_path}/pipe' & wait")
    command = [sys.executable, "-m", "compiler", "build", "m.onnx", "-t", "x5", "-o", "m.bin", "--timing-only"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    restore_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    with subprocess.Popen(command, env=environment, preexec_fn=restore_interrupt) as process, open("pipe") as pipe:
        assert pipe.readline() == "started\n"
        process.send_signal(number)
        assert pipe.read() == ""
    assert not Path("m.bin").exists()
    if number != signal.SIGKILL:
        assert (process.returncode, list(Path("tmp").glob("npufit-*"))) == (130, [])
