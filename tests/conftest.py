import pytest
from hypothesis import settings

from heddle.core import hub
from support import SMOL

settings.register_profile("heddle", derandomize=True, deadline=None, database=None)
settings.load_profile("heddle")


@pytest.fixture(scope="session")
def smol_folder():
    folder = hub.fetch_description(SMOL, None)
    hub.fetch_weights(SMOL, folder)
    return folder
