import pytest
import tables


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    session = getattr(config, "_benchmarksession", None)
    if session and session.benchmarks:
        terminalreporter.section("ratios (above, a round is one turn of every candidate)")
        for table in (tables.speed, tables.products):
            terminalreporter.line(table([entry.extra_info for entry in session.benchmarks]))
