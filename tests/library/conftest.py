import pytest

from heddle import Engine
from heddle.core.toy import write_toy


@pytest.fixture(scope="session")
def endless_toy(tmp_path_factory):
    """Its context is too long for any test to reach the end of."""
    return write_toy(tmp_path_factory.mktemp("endless"), max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def engine(endless_toy):
    with Engine(endless_toy, max_running=4) as engine:
        yield engine


@pytest.fixture
def figures(engine):
    """What the server would show in /metrics."""
    return engine._engine.models.find(None, "generator").base.figures
