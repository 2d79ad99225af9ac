import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.fit.containment.playground import Playground
from tests.fit.containment.shapes import SHAPES


@pytest.fixture
def ground():
    """It is not under `tmp_path`, which only its owner can enter."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    top = Path(tempfile.mkdtemp(prefix="ground-")).resolve()
    top.chmod(0o755)
    playground = Playground(top)
    yield playground
    shutil.rmtree(top)
    shutil.rmtree(playground.shm, ignore_errors=True)


@pytest.fixture(params=SHAPES)
def shaped(request, ground):
    ground.shape, ground.prefix = request.param, SHAPES[request.param]()
    return ground


@pytest.fixture(params=["this-user", "nobody"])
def anyone(request, shaped):
    """Root's namespaces work otherwise than an ordinary user's, so root tests both."""
    if request.param == "nobody":
        if os.getuid():
            pytest.skip("this user is an ordinary one")
        shaped.hand_to_nobody()
    return shaped
