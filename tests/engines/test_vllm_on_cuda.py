"""What a start on a GPU depends on, as far as it can run without one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from sayso import ResourceError, SettingsError
from sayso.engines.vllm.vllm_args import engine_args
from sayso.settings import ModelSettings
from tests.engines import pretend_gpu
from tests.engines.pretend_gpu import BLOCK

T4, A100 = (7, 5), (8, 0)


@pytest.fixture(scope="module")
def on_cuda():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend_gpu.install) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def graphs_and(**expected):
    return (expected | {"graphs": ("PIECEWISE", 2048)}).items()


@pytest.mark.vllm
def test_vllm_accepts_our_arguments_and_keeps_only_prefill_graphs(on_cuda, jade_real_layout):
    expected = graphs_and(our_scheduler=True, graphs_without_compiling=True, rank=256)
    assert on_cuda(pretend_gpu.describe, jade_real_layout).items() >= expected


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("smol", graphs_and(our_scheduler=False, prefix_caching=True, rank=None)),
        ("pplx", graphs_and(architecture="SaysoReadout", our_scheduler=True, graphs_without_compiling=True)),
        ("pplx-noncausal", graphs_and(architecture="D3ForSequenceClassification", prefix_caching=False)),
        ("d3", graphs_and(architecture="D3ForSequenceClassification", prefix_caching=False)),
    ],
)
def test_vllm_accepts_our_arguments_for_the_other_layouts(on_cuda, smol, release_of, release, expected):
    assert on_cuda(pretend_gpu.describe, smol if release == "smol" else release_of(release)).items() >= expected


@pytest.mark.vllm
def test_the_readout_model_is_built_on_the_fused_class(on_cuda):
    assert on_cuda(pretend_gpu.readout_base) == "vllm.models.qwen3_5.nvidia.model"


@pytest.mark.vllm
def test_a_long_state_that_comes_back_with_another_ending_resumes_from_its_last_block(on_cuda, jade_hybrid):
    opening, end = list(range(5 * BLOCK)), 5 * BLOCK + 256
    state, other = [*opening, *[1] * 256], [*opening, *[2] * 256]
    prompts = [([*state, 3], True), ([*state, *[4] * 40], False), ([*other, 3], True)]
    kept, question, again = on_cuda(pretend_gpu.schedule, jade_hybrid, prompts)
    assert kept == (0, [5 * BLOCK, end, end + 1])
    assert question == (end, [end + 40])
    assert again[0] == 5 * BLOCK


@pytest.mark.vllm
def test_a_shorter_state_gets_its_checkpoint_within_one_step(on_cuda, jade_hybrid):
    state = list(range(end := 2 * BLOCK + 256))
    kept, question = on_cuda(pretend_gpu.schedule, jade_hybrid, [([*state, 3], True), ([*state, *[4] * 40], False)])
    assert (kept, question) == ((0, [end + 1]), (end, [end + 40]))


@pytest.fixture
def arguments(checkpoint, monkeypatch):
    def make(capability, **settings):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        return engine_args(checkpoint.weights, ModelSettings(model="m", **settings), "cuda", hybrid=True)

    return make


def test_a_gpu_without_bfloat16_runs_float16_unless_bfloat16_is_asked_for(arguments):
    assert (arguments(A100)["dtype"], arguments(T4)["dtype"]) == ("bfloat16", "float16")
    with pytest.raises(ResourceError, match=r"cannot run on this GPU\. Set it to float16"):
        arguments(T4, dtype="bfloat16")


def test_a_users_compilation_config_changes_only_the_keys_that_it_has(arguments):
    given = {"max_prefill_cudagraph_capture_tokens": 4096}
    merged = arguments(A100, engine_args={"compilation_config": given})["compilation_config"]
    assert merged == given | {"cudagraph_mode": "PIECEWISE"}


def test_engine_args_change_the_tuning_but_not_what_answers_depend_on(arguments):
    given = {"max_num_seqs": 7, "quantization": "fp8"}
    assert arguments(A100, engine_args=given).items() >= given.items()
    with pytest.raises(SettingsError, match="cannot set logprobs_mode"):
        arguments(A100, engine_args={"logprobs_mode": "processed_logprobs"})
