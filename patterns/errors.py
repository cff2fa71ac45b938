"""Errors reported to the user, and the match failures that rules report to the rewrite driver."""


class CompileError(Exception):
    """The model could not be compiled. The message names the cause and a fix."""


class InputError(CompileError):
    """An input file or an option is invalid."""


class MatchFailure(Exception):
    """A rule does not apply at a node. The message is the reason shown to the user."""


class UnknownShapeError(MatchFailure):
    """The type, rank or size of a tensor is not known. A rule that asks for it does not apply."""


def require(condition: object, reason: str) -> None:
    """Raise `MatchFailure` with `reason`, which abandons the current rewrite, unless `condition` is true."""
    if not condition:
        raise MatchFailure(reason)
