"""A pytest plugin: with `--rule-coverage`, the run fails unless every built-in rule rewrote a graph in some test.

Tests that need the reference material do not count, so the result is the same without it.
"""

import pytest

from passes import get_all_rules
from patterns import Editor

fired_rules = set()
unfired_rules = []


def pytest_addoption(parser):
    parser.addoption("--rule-coverage", action="store_true", help="fail unless every built-in rule fires in a test")


@pytest.fixture(autouse=True)
def record_fired_rules(request, monkeypatch):
    record = Editor.record

    def record_and_count(editor, rewrite):
        fired_rules.add(rewrite.rule)
        record(editor, rewrite)

    if "shared" not in request.fixturenames:
        monkeypatch.setattr(Editor, "record", record_and_count)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    fired_rules.update(getattr(node, "workeroutput", {}).get("fired_rules", ()))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):  # a pytest-xdist worker
        session.config.workeroutput["fired_rules"] = sorted(fired_rules)
    elif session.config.getoption("--rule-coverage"):
        unfired_rules.extend(sorted(get_all_rules().keys() - fired_rules))
        if unfired_rules:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    if unfired_rules:
        terminalreporter.write_line(f"Rules that fired in no test: {', '.join(unfired_rules)}", red=True)
