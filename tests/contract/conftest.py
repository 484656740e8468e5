import pytest

from tests.contract.subjects import SUBJECTS, make_params


@pytest.fixture(params=SUBJECTS, ids=lambda subject: subject.name, scope="session")
def subject(request):
    return request.param


@pytest.fixture(params=[s for s in SUBJECTS if not s.alias], ids=lambda s: s.name, scope="session")
def family(request):
    """Each implementation once, for the tests that compile a run of their own."""
    return request.param


@pytest.fixture
def params():
    return make_params()
