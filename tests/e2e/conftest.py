import pytest
from playwright.sync_api import sync_playwright

from tests.commands import program


@pytest.fixture(scope="module")
def browser():
    """It resolves no host, not even loopback, which would make it probe for a route to its makers' DNS server.

    So a test hands it each response.
    """
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
