import ctypes
import dataclasses
import functools
import gc
import importlib.metadata
import os
import platform
import re
import shutil
import sys
from unittest import mock

import cachetools
import pytest
from hypothesis import HealthCheck, settings

from tests import families, head_families, makers, releases, tickets
from tests.commands import ROOT, program

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
# Most tests hold answers to float32's bounds. This makes `dtype: auto` mean float32 on any CPU, in servers too.
if platform.machine() == "x86_64":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
for name in [name for name in os.environ if name.startswith("SAYSO_") and not name.startswith("SAYSO_TEST_")]:
    del os.environ[name]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_VLLM = any(importlib.metadata.distributions(name="vllm"))
# Every fixture that downloads or builds a model stands on one of these.
MODEL_FIXTURES = {"smol", "smolvlm", "minilm", "llama", "hybrid", "jade_real_layout", "jade_large_logits", "release_of"}
LARGE_GROUPS = dict.fromkeys(("server", "checkpoint", "engines"), "engines")
LARGE_GROUPS |= dict.fromkeys(("e2e", "cluster", "helm"), "servers")
NO_VLLM = "the tests on real vLLM are skipped; `make test` sets it up only on x86-64 Linux with a C++ compiler"


def applies(item):
    """A test marked `only` exists for those of its fixtures' parameters whose ids match the mark's pattern."""
    return all(re.search(mark.args[0], item.callspec.id) for mark in item.iter_markers("only"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)
    # `make test` runs two lanes side by side, since starting an engine keeps only one core busy. Each lane begins with
    # one of the two large groups, and then takes small ones, so that they end together.
    for item in items:
        if MODEL_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.model)
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(LARGE_GROUPS.get(folder, folder)))
    if HAS_VLLM:
        return
    if os.environ.get("CI"):
        raise pytest.UsageError(f"CI allows no skip, and {NO_VLLM}.")
    for item in items:
        if item.get_closest_marker("vllm"):
            item.add_marker(pytest.mark.skip(reason=NO_VLLM))


def pytest_collection_finish():
    # The libraries and the tests are millions of objects that stay, and each full collection would visit them all.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    if not HAS_VLLM:
        terminalreporter.write_line(f"Note: {NO_VLLM}.", yellow=True)


@pytest.fixture(scope="module", autouse=True)
def memory_returned():
    """glibc keeps what models have freed, and Ray kills its workers when the machine runs low."""
    yield
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        gc.collect()
        trim(0)


@pytest.fixture(scope="session", autouse=True)
def tokenizers_prepared_once():
    """Preparing a tokenizer takes a second, and hundreds of tests open the same few. Each gets a copy of the first."""
    from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer

    prepare, prepared = PromptTokenizer.__init__, cachetools.LRUCache(8)

    def prepare_or_copy(self, original, *arguments, **options):
        settings = original.name_or_path, original.chat_template, original.special_tokens_map, arguments, options
        if (key := (original.backend_tokenizer.to_str(), repr(settings))) not in prepared:
            prepare(self, original, *arguments, **options)
            prepared[key] = vars(self).copy()
        vars(self).update(prepared[key])

    with mock.patch.object(PromptTokenizer, "__init__", prepare_or_copy):
        yield


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    """`dtype: auto` means bfloat16 in this process. A CPU that lacks the instructions emulates them."""
    monkeypatch.setattr("sayso.runtime.engines.placement.cpu_has_bfloat16", lambda: True)


@pytest.fixture(scope="session")
def smol():
    return releases.download()


@pytest.fixture(scope="session")
def minilm():
    return releases.download(releases.MINILM)


@pytest.fixture(scope="session")
def sklearn():
    """It is installed apart: transformers would import it at every start."""
    sys.path.append(str(ROOT / ".cache/scikit-learn"))
    try:
        import sklearn.calibration
        import sklearn.linear_model
        import sklearn.metrics
    finally:
        sys.path.pop()
    return sklearn


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return releases.tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return releases.tiny_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def jade_llama(tmp_path_factory, llama):
    return releases.jade(tmp_path_factory.mktemp("jade-llama"), llama)


@pytest.fixture(scope="session")
def jade_smol(tmp_path_factory, smol):
    return releases.jade(tmp_path_factory.mktemp("jade-smol"), smol)


@pytest.fixture(scope="session")
def jade_hybrid(tmp_path_factory, hybrid):
    return releases.jade(tmp_path_factory.mktemp("jade-hybrid"), hybrid)


@pytest.fixture(scope="session")
def jade_real_layout(tmp_path_factory):
    """As the real JADE probably is: a small rank in the decoder and 256 in the head, over the multimodal layout."""
    base = releases.tiny_hybrid(tmp_path_factory.mktemp("multimodal"), multimodal=True)
    return releases.jade(tmp_path_factory.mktemp("jade-real-layout"), base, head_rank=256)


@pytest.fixture(scope="session")
def jade_large_logits(tmp_path_factory):
    return releases.jade_with_large_logits(tmp_path_factory.mktemp("large-logits"))


@pytest.fixture(scope="session")
def release_of(tmp_path_factory):
    """A small release of each other family, by its name in tests/families.py or tests/head_families.py."""
    builders = families.BUILDERS | families.MORE_BUILDERS | head_families.BUILDERS
    return functools.cache(lambda name: builders[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def makers_of(release_of):
    """It keeps only the latest, because some of them hold large models."""
    return functools.lru_cache(1)(lambda name: makers.ORACLES[name.partition("-")[0]](release_of(name)))


@pytest.fixture(scope="session")
def oracle_of(release_of):
    from tests.family_oracles import ORACLES

    return functools.cache(lambda name: ORACLES[name](release_of(name)))


@pytest.fixture(scope="session")
def checkpoint_of(release_of, open_checkpoint):
    return functools.cache(lambda name: open_checkpoint(release_of(name), **families.settings(name, release_of(name))))


@pytest.fixture(scope="session")
def smolvlm():
    return releases.download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def oracle_for():
    from tests.oracle import Oracle

    return functools.cache(Oracle)


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def open_checkpoint():
    from sayso.operation.settings import ModelSettings
    from sayso.runtime import formats

    return lambda folder, **more: formats.open_checkpoint(ModelSettings(model=str(folder), **more))


@pytest.fixture(scope="session")
def checkpoint(open_checkpoint, jade_llama):
    return open_checkpoint(jade_llama)


@pytest.fixture(scope="session")
def make_request():
    from sayso.core.image_sources import read_sources
    from sayso.core.questions import Query, validate

    def make(state, questions, key=None, images=()):
        request = validate(Query, {"state": state, "questions": questions}).to_request(key)
        return dataclasses.replace(request, images=read_sources(images, 255))

    return make


@pytest.fixture(scope="module")
def browser():
    """It resolves no host, not even loopback, which would make it probe for a route to its makers' DNS server.

    So a test hands it each response.
    """
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with rows.csv and team.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    tickets.write_sample(tmp_path)
    return tmp_path


@pytest.fixture
def suite(folder):
    tickets.invoke("suite build rows.csv --question team.json -o suite")
    return folder / "suite"


@pytest.fixture
def server():
    with tickets.answering() as server:
        yield server
