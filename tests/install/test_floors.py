"""The oldest versions that pyproject.toml allows really work."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.install.test_extras import check_mcp, check_service
from tests.install.venvs import TESTED
from tests.support.command import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEST_TOOLS = {
    *("pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"),
    *("hypothesis", "mypy", "oauthlib", "trustme"),
}


def floors(requirements):
    return [
        f"{requirement.name}=={specifier.version}"
        for requirement in map(Requirement, requirements)
        for specifier in requirement.specifier
        if specifier.operator == ">="
    ]


@pytest.fixture(scope="module")
def oldest(new_venv, wheel):
    tools = [line for line in TESTED if line.partition("==")[0] in TEST_TOOLS]
    return new_venv().install(wheel, *tools, versions=floors(PROJECT["dependencies"]))


def test_the_quick_tests_pass(oldest, repository):
    quick = (ROOT / "tests/quick.txt").read_text().splitlines()
    # The service's tests need extras, and those need newer versions than the base does.
    arguments = [each for each in quick if not each.startswith(("tests/service/", "tests/docs/"))]
    # These two fail on the releases of pydantic and msgspec just below the floors.
    arguments += ["tests/destinations/test_credentials.py", "tests/existing/test_declaring.py"]
    oldest.run("pytest", *arguments, cwd=repository)


def test_the_source_uses_no_name_or_argument_that_they_lack(oldest, tmp_path):
    """The other tests here run only a part of it."""
    command = [sys.executable, "-m", "mypy", "--python-executable", oldest.bin / "python"]
    command += ["--check-untyped-defs", "--package", "onceward"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.search(r"\d{3} source files", report), report
    lacking = re.findall(r".*\[(?:attr-defined|call-arg)\]", report)
    # mypy puts a question mark after a type that comes from a missing extra.
    assert [line for line in lacking if "? has no attribute" not in line] == []


def test_an_activity_is_guarded_on_a_real_server(oldest):
    oldest.check_guarded_activity()


def test_each_fault_works(oldest, repository):
    """It wraps private parts of the SDK and of aiohttp."""
    oldest.run("pytest", "examples/test_transfer.py", cwd=repository)


def test_the_demo_runs(oldest):
    oldest.check_demo()


async def test_the_extras_work(new_venv, wheel, tmp_path_factory, reference, postgres):
    extras = [each for listed in PROJECT["optional-dependencies"].values() for each in listed]
    venv = new_venv().install(f"{wheel}[all]", versions=floors(extras))
    await check_service(venv, tmp_path_factory.mktemp("serve"), reference, postgres.new_database())
    await reference.clear()
    await check_mcp(venv, tmp_path_factory.mktemp("mcp"), reference)
