import tracemalloc
from functools import partial

import numpy as np

from compiler import Options
from compiler.files.config_files import write_config_files
from compiler.files.reading import read_model
from compiler.quantization.calibration.samples import read_samples
from compiler.testing import parse


def test_every_content_type_is_written(tmp_path):
    contents = {"c": "µ", "c.bytes": b"1", "c.lazy": lambda: b"2", "c.chunks": lambda: iter([b"3", b"4"])}
    write_config_files(tmp_path / "c", {tmp_path / name: content for name, content in contents.items()})
    assert [(tmp_path / name).read_bytes() for name in contents] == ["µ".encode(), b"1", b"2", b"34"]


def test_samples_stream_to_disk(tmp_path):
    stack = np.arange(100, dtype=np.float32).repeat(1 << 16).reshape(100, -1)
    np.savez_compressed(tmp_path / "samples.npz", x=stack)
    model = read_model(parse("g (float[1, 65536] x) => (float[1, 65536] y) { y = Relu(x) }"))
    tracemalloc.start()
    samples = read_samples(model, Options(calibrate=tmp_path / "samples.npz")).select_evenly(100)
    files = {tmp_path / f"c.data/{i}.bin": partial(lambda i: samples[i]["x"].tobytes(), i) for i in range(100)}
    write_config_files(tmp_path / "c", {tmp_path / "c": "", **files})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stack.nbytes / 10
    assert b"".join(path.read_bytes() for path in files) == stack.tobytes()
