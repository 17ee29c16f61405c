import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

pytest_plugins = [
    f"tests.fixtures.{file.stem}" for file in sorted((ROOT / "tests/fixtures").glob("[a-z]*.py"))
]


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets that docs/benchmarks.md describes."""
    directory = os.environ.get("PUBLIC_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("PUBLIC_DATA names no directory of public data sets")
    return Path(directory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a service test that skips has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") and item.get_closest_marker("service"):
        report.outcome = "failed"
        report.longrepr = f"a service test may not skip in CI: {report.longrepr[2]}"
    return report
