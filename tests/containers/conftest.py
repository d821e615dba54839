import os
import subprocess
from contextlib import ExitStack, closing

import docker
import pytest

from tests.containers.rig import ROOT, Rig


def pytest_collection_modifyitems(items):
    # The first build, and pulling images, may take longer than any test.
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "containers"):
            item.add_marker(pytest.mark.timeout(240, func_only=True))


@pytest.fixture(scope="session")
def image():
    """The product's image, built from the source as it is now."""
    try:
        with closing(docker.from_env(timeout=20)) as engine:
            engine.ping()
    except (docker.errors.DockerException, OSError) as error:
        if os.environ.get("CONTAINERS_REQUIRED"):
            raise
        pytest.skip(f"no Docker engine answers: {error}")
    arguments = ["--build-arg=IMAGE_PYTHON", "--build-arg=IMAGE_OFFLINE", "--tag=onceward:test"]
    subprocess.run(["docker", "build", "--force-rm", *arguments, ROOT], check=True, timeout=1200)
    return "onceward:test"


@pytest.fixture(scope="module")
def servers(image):
    with ExitStack() as stack:
        yield Rig(stack, image)


@pytest.fixture
def rig(servers):
    """The servers, with no worker yet."""
    with servers.workers:
        yield servers
