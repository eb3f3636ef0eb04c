"""Our patches of Ray and uvicorn, when what they patch has changed."""

import runpy
import subprocess
import sys

import pytest

from sayso.errors import ResourceError
from tests.commands import environment

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")

PROXY, CONNECTION = "sayso_cluster.gateway.proxy", "sayso.server.connection"
PROTOCOL = "uvicorn.protocols.http.httptools_impl.HttpToolsProtocol"


@pytest.mark.parametrize(
    ("old", "new"),
    [("status 404", "status 410"), (".frontend_host", ".host"), ("server.host", "server.ip"), ("_algorithm", "_by")],
)
def test_a_changed_line_of_rays_haproxy_template_is_an_error(monkeypatch, old, new):
    from ray.serve._private import haproxy_templates

    changed = haproxy_templates.HAPROXY_CONFIG_TEMPLATE.replace(old, new)
    monkeypatch.setattr(haproxy_templates, "HAPROXY_CONFIG_TEMPLATE", changed)
    with pytest.raises(ResourceError, match=r"cannot patch ray 2\..* template no longer has"):
        runpy.run_module(PROXY)


@pytest.mark.parametrize(
    ("module", "function", "name"),
    [
        (PROXY, "ray.serve._private.haproxy.HAProxyApi._generate_config_file_internal", "HAPROXY_CONFIG_TEMPLATE"),
        (PROXY, "ray.serve._private.http_util.start_asgi_http_server", "set_socket_reuse_port"),
        (PROXY, "uvicorn.Config.load", "HTTP_PROTOCOLS"),
        (CONNECTION, f"{PROTOCOL}.on_headers_complete", "on_headers_complete"),
    ],
)
def test_a_patched_name_that_is_no_longer_used_is_an_error(monkeypatch, module, function, name):
    def rewritten():
        pass

    runpy.run_module(module)
    rewritten.__module__ = function
    monkeypatch.setattr(function, rewritten)
    with pytest.raises(ResourceError, match=f"cannot patch {function.partition('.')[0]} .* no longer has {name}"):
        runpy.run_module(module)


def test_a_local_start_fails_before_ray_runs():
    script = """
import uvicorn
from sayso_cluster.launch.local import start_ray

del uvicorn.Config.load
with start_ray(cpus=1):
    pass
"""
    result = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert "cannot patch uvicorn" in result.stderr.splitlines()[-1]
