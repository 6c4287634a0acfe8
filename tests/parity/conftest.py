import json
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file

SHIPPED = Path(__file__).resolve().parents[1] / "golden"


@pytest.fixture(scope="session")
def golden(request):
    """Reads a file by name. Only a folder given by --golden-dir may lack one, which skips the test."""
    folder = request.config.getoption("--golden-dir")

    def read(name, source="dinov3"):
        path = folder / source / name
        if not path.exists():
            (pytest.fail if folder.resolve() == SHIPPED else pytest.skip)(f"{path} is absent")
        return json.loads(path.read_text()) if path.suffix == ".json" else load_file(path)

    return read


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield
