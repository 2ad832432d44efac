import pytest
from seeing import toy_idefics3


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    """A toy's folder, and transformers' processor."""
    folder = tmp_path_factory.mktemp("idefics3")
    return folder, toy_idefics3(folder)[1]
