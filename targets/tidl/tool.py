"""Runs TI's fork of ONNX Runtime, as `docs/model_compilation.md` of edgeai-tidl-tools describes it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patterns import Array, InputError
from targets.process import ToolOutput, ToolRunner
from targets.python_tool import generate_script_files, read_script_outputs
from targets.toolchain import CONFIG_NAME, MODEL_FILE, BuildResult, ConfigRequest, FileContent, VendorTool

_CONFIG_FILE = f"{CONFIG_NAME}.json"
_ARTIFACTS = f"{Path(MODEL_FILE).stem}_artifacts"
_SCRIPT = Path(__file__).with_name("provider_script.py")
_TOOLS_VARIABLE = "TIDL_TOOLS_PATH"
_ERROR_LINE = re.compile(r"^.*(?:\bERROR\b|^[\w.]+(?:Error|Fail|Exception): ).*$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class TidlTool(VendorTool):
    """The Python that has TI's ONNX Runtime, with the native tools in `TIDL_TOOLS_PATH`."""

    name = "TI's ONNX Runtime"
    executable_name = "python3"
    install_hint = (
        "Run `git clone https://github.com/TexasInstruments/edgeai-tidl-tools` and follow its setup in a Python "
        f"environment of its own. Then set {_TOOLS_VARIABLE}, and pass that environment as --toolchain"
    )
    board_file_patterns = (MODEL_FILE, _CONFIG_FILE, f"{_ARTIFACTS}/*_net.bin", f"{_ARTIFACTS}/*")
    board_file_suffix = ".tar"

    def find_executable(self, directory: Path | None) -> Path:
        if not os.path.isdir(os.environ.get(_TOOLS_VARIABLE, "")):
            raise InputError(f"{_TOOLS_VARIABLE} is not set to a directory. {self.install_hint}")
        return VendorTool.find_executable(self, directory)

    def list_installed_files(self, executable: Path) -> Iterable[Path]:
        return [executable, *sorted(path for path in _get_tools_directory().iterdir() if path.is_file())]

    def generate_build_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        return self.generate_inference_files(request)  # the provider calibrates on the inputs that it runs

    def parse_progress(self, line: str) -> str | None:
        return line.removeprefix("npufit: ") if line.startswith("npufit: ") else None

    def run_build(self, runner: ToolRunner, model_path: Path) -> ToolOutput:
        output = _run_provider(runner, "TIDLCompilationProvider")
        if output.exit_status and re.search("has no TIDLCompilationProvider|No module named", output.log):
            raise InputError(f"{runner.executable} does not have {self.name}. {self.install_hint}")
        return output

    def parse_error(self, log: str) -> str:
        return match[0].strip() if (match := _ERROR_LINE.search(log)) else ""

    def parse_result(self, log: str, files: Mapping[str, bytes]) -> BuildResult:
        """`allowedNode.txt` has the subgraph count, and then the node count and the node indices of each subgraph."""
        subgraph_count = sum(name.endswith("_net.bin") for name in files)
        numbers = [int(word) for word in re.findall(rb"\d+", files.get(f"{_ARTIFACTS}/allowedNode.txt", b""))]
        total = re.search(rb"numGraphNodes=(\d+)", files.get(f"{_ARTIFACTS}/onnxrtMetaData.txt", b""))
        host_node_count = int(total[1]) - (len(numbers) - 1 - numbers[0]) if total and numbers else None
        return BuildResult(files=files, subgraph_count=subgraph_count, host_node_count=host_node_count, log=log)

    def generate_inference_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        def get_sample(index: int) -> list[Array]:
            feeds = request.samples[index]
            return [feeds[source] for source in request.input_names.values()]

        return generate_script_files(_SCRIPT, list(request.input_names), len(request.samples), get_sample)

    def run_inference(self, runner: ToolRunner, request: ConfigRequest) -> Iterable[Sequence[Array]]:
        """On a PC, the execution provider emulates the accelerator."""
        return read_script_outputs(runner, _run_provider(runner, "TIDLExecutionProvider"), len(request.samples))


def _get_tools_directory() -> Path:
    return Path(os.environ[_TOOLS_VARIABLE]).absolute()


def _run_provider(runner: ToolRunner, provider: str) -> ToolOutput:
    tools = str(_get_tools_directory())
    library_path = os.pathsep.join(filter(None, [tools, os.environ.get("LD_LIBRARY_PATH")]))
    runner = replace(runner, environment={_TOOLS_VARIABLE: tools, "LD_LIBRARY_PATH": library_path})
    return runner.run(runner.executable, _SCRIPT.name, provider, MODEL_FILE, _CONFIG_FILE)
