"""TOML values with their key paths, so that validation errors include a line number."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from patterns import InputError

_TYPE_DESCRIPTIONS = {
    str: "a quoted string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    dict: "a table",
}


@dataclass(frozen=True)
class Entry:
    """The value at the key path `keys` of `file`, whose full content is `text`."""

    file: Path
    text: str
    keys: tuple[str, ...]
    value: Any

    @classmethod
    def read(cls, file: Path) -> Entry:
        """Parse `file` and return its root table."""
        try:
            text = file.read_text(encoding="utf-8-sig")
            return cls(file, text, (), tomllib.loads(text))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text. TOML files must be saved as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            lines = (text.split("\n")[int(number) - 1] for number in re.findall(r"at line (\d+)", str(error)))
            raise InputError(
                f"{file} is not valid TOML: {error}" + "".join(f" in {line!r}" for line in lines)
            ) from None

    @property
    def name(self) -> str:
        return self.keys[-1]

    @property
    def location(self) -> str:
        """The file, line and key, for messages."""
        return f"{self.file}, line {self._find_line_number()}: {'.'.join(self.keys)}" if self.keys else str(self.file)

    def fail(self, message: str) -> NoReturn:
        """Raise an InputError with `message`, prefixed by this entry's file, line and key path."""
        raise InputError(f"{self.location}: {message}")

    def get_value(self, expected_type: type) -> Any:
        """Return the value, or fail if it is not an `expected_type`. An int is accepted as a float."""
        if type(self.value) is not expected_type and (expected_type, type(self.value)) != (float, int):
            self.fail(f"must be {_TYPE_DESCRIPTIONS[expected_type]}, not {self.value!r}")
        return self.value

    def get_list(self, item_type: type) -> list[Any]:
        """Return the value as a list of `item_type`. A scalar becomes a list of one item."""
        items = self.value if isinstance(self.value, list) else [self.value]
        return [replace(self, value=item).get_value(item_type) for item in items]

    def validate_choice(self, choice: str, choices: Collection[str], description: str) -> str:
        """Return `choice` if it is in `choices`. Otherwise fail, and suggest the closest match."""
        if choice not in choices:
            lowered = {name.lower(): name for name in choices}
            nearest = difflib.get_close_matches(choice.lower(), lowered, n=1)
            choices_hint = f" Choose from: {', '.join(choices)}" * (0 < len(choices) < 30)
            self.fail(
                f"{choice} is not {description}."
                + (f" Did you mean {lowered[nearest[0]]}?" if nearest else choices_hint)
            )
        return choice

    def __iter__(self) -> Iterator[Entry]:
        return (replace(self, keys=(*self.keys, key), value=value) for key, value in self.get_value(dict).items())

    def get_fields(self, allowed_keys: Collection[str], description: str = "a valid key") -> dict[str, Entry]:
        """Return the entries of this table by key, or fail if a key is not in `allowed_keys`."""
        return {entry.validate_choice(entry.name, allowed_keys, description): entry for entry in self}

    def _find_line_number(self) -> int:
        """Return the line number of this key.

        tomllib records no locations, so this finds the longest prefix of the file that parses and lacks the key.
        """
        lines, prefix_line_count = self.text.split("\n"), 0
        for count in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                table = tomllib.loads("\n".join(lines[:count]))
                for key in self.keys[:-1]:
                    table = table.get(key, {})
                if self.name in table:
                    break
                prefix_line_count = count
        return prefix_line_count + 1
