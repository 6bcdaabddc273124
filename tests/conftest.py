"""Fixtures over the test bed. A run that needs the kernel starts again in isolation."""

import pytest

from testbed import SetupError, isolation
from testbed.namespace import Namespace


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    fixtures = {name for item in session.items for name in item.fixturenames}
    if "isolated" in fixtures and not session.config.option.collectonly:
        try:
            with session.config.pluginmanager.getplugin(
                "capturemanager"
            ).global_and_fixture_disabled():
                isolation.isolate()
        except SetupError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.fixture(scope="session")
def isolated():
    """Root, in namespaces of this run's own. Any test that touches the kernel depends on it."""
    assert isolation.is_isolated(), "name this fixture as an argument, so that collection sees it"


@pytest.fixture
def netns(isolated):
    """An empty network namespace."""
    with Namespace() as namespace:
        yield namespace
