"""A cache of vendor runs, keyed by the content of their input files. Each entry is one zip file."""

import hashlib
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from compiler.files.transaction import stage_file
from compiler.files.writing import compute_sha256
from patterns import InputError

MAX_CACHE_BYTES = 4 << 30
_FORMAT_VERSION = 1
_ENTRY_PATTERN = "[0-9a-f]" * 64 + ".zip"


def compute_cache_key(directory: Path, context: str) -> str:
    """Return a digest of `context`, and of the relative path and content of every file in `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    digests = [(path.relative_to(directory).as_posix(), compute_sha256(path)) for path in paths]
    return hashlib.sha256(ascii((_FORMAT_VERSION, context, digests)).encode()).hexdigest()


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "npufit", "builds")


@dataclass(frozen=True)
class BuildCache:
    """The entries in `directory`. An entry that cannot be read or written is a cache miss, and never an error."""

    directory: Path

    def load(self, key: str) -> dict[str, bytes] | None:
        """Return the files stored under `key`, or None if the entry is missing or fails its checksums."""
        path = self.directory / f"{key}.zip"
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
            return None
        with suppress(OSError):
            os.utime(path)
        return files

    def store(self, key: str, files: Mapping[str, bytes]) -> None:
        """Store `files` under `key`, and evict the least recently used entries beyond `MAX_CACHE_BYTES`."""
        with suppress(OSError, InputError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with stage_file(self.directory / f"{key}.zip") as staged:
                staged.touch(mode=0o600)  # an entry contains the model's weights
                with zipfile.ZipFile(staged, "w") as archive:
                    for name, content in files.items():
                        archive.writestr(name, content)
            total_bytes = 0
            for path in sorted(self.directory.glob(_ENTRY_PATTERN), key=os.path.getmtime, reverse=True):
                total_bytes += path.stat().st_size
                if total_bytes > MAX_CACHE_BYTES:
                    path.unlink()
