import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Save text as it is, or records as JSON lines, under a name that tells nothing."""

    def write(*content, name="data"):
        lines = [item if isinstance(item, str) else json.dumps(item) for item in content]
        path = tmp_path / name
        path.write_bytes("\n".join(lines).encode())
        return path

    return write
