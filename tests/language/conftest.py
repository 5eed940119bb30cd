import runpy

import pytest
from conformance.conftest import pytest_generate_tests  # noqa: F401  (a test that takes `target` runs on each)


@pytest.fixture
def load(tmp_path):
    """Save text or bytes as kernels.py, run that, and give its globals."""

    def load(source):
        path = tmp_path / "kernels.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return runpy.run_path(str(path))

    return load
