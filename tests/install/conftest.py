import asyncio
import shutil
import sys

import pytest

from onceward.local.programs import program
from tests.install.venvs import Venv, run
from tests.support.command import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The files as they are now, committed or not, without what earlier builds left here."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message=test")):
        run("git", *author, *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that a file which that lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, repository, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def new_venv(tmp_path_factory):
    temporal = asyncio.run(program("temporal", "temporalio-cli"))
    made = []

    def make():
        made.append(Venv(tmp_path_factory.mktemp("install"), temporal))
        return made[-1]

    yield make
    for each in made:
        shutil.rmtree(each.folder)
