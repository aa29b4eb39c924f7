import pytest

from tests.plugin.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
