import pytest

from tests.contract.subjects import SUBJECTS, loop, make_params


@pytest.fixture(params=SUBJECTS, ids=lambda subject: subject.name, scope="session")
def subject(request):
    return request.param


@pytest.fixture
def params():
    return make_params()


@pytest.fixture
def expected(subject):
    """The parameters after the plain loop."""
    return loop(subject, make_params())[0]
