from pathlib import Path

import pytest

from collectives import broadcast_object


@pytest.fixture
def folder(tmp_path_factory, rank):
    """One that all ranks share."""
    return Path(broadcast_object(None if rank else str(tmp_path_factory.mktemp("shared"))))
