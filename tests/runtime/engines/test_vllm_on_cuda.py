"""What a start on a GPU depends on, as far as it can run without one."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from sayso import ResourceError, SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.vllm.vllm_args import engine_args
from tests.runtime.engines import pretend_gpu, pretend_worker
from tests.runtime.engines.pretend_gpu import BLOCK

T4, A100 = (7, 5), (8, 0)
WITHOUT_OURS = {"scheduler_cls": None}


@pytest.fixture(scope="module")
def on_cuda():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend_gpu.install) as process:
        yield lambda function, *args, **options: process.submit(function, *args, **options).result()


def graphs_and(**expected):
    return (expected | {"graphs": ("PIECEWISE", 2048), "head": "torch.float32"}).items()


@pytest.mark.vllm
@pytest.mark.parametrize("merge", [True, False])
def test_vllm_accepts_our_arguments_and_keeps_only_prefill_graphs(on_cuda, jade_real_layout, merge):
    expected = graphs_and(our_scheduler=True, graphs_without_compiling=True, unit=64, rank=None if merge else 256)
    assert on_cuda(pretend_gpu.describe, jade_real_layout, merge).items() >= expected


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("smol", graphs_and(our_scheduler=False, prefix_caching=True, rank=None)),
        ("pplx", graphs_and(architecture="SaysoReadout", our_scheduler=True, graphs_without_compiling=True)),
        ("pplx-noncausal", graphs_and(architecture="D3ForSequenceClassification", prefix_caching=False)),
        ("clef", graphs_and(architecture="SaysoClef", prefix_caching=False, graphs_without_compiling=True)),
        ("d3", graphs_and(architecture="D3ForSequenceClassification", prefix_caching=False)),
    ],
)
def test_vllm_accepts_our_arguments_for_the_other_layouts(on_cuda, smol, release_of, release, expected):
    assert on_cuda(pretend_gpu.describe, smol if release == "smol" else release_of(release)).items() >= expected


@pytest.mark.vllm
@pytest.mark.parametrize("release", ["pplx", "clef"])
def test_a_checkpoint_with_a_head_of_its_own_runs_in_the_fused_class(on_cuda, release_of, release):
    assert "vllm.models.qwen3_5.nvidia.model" in on_cuda(pretend_gpu.model_classes, release_of(release))


@pytest.mark.vllm
def test_clef_loads_every_tensor_but_those_of_its_head(on_cuda, release_of):
    folder, kept = release_of("clef"), ["model.visual.norm.weight", "language_model.model.norm.weight"]
    assert on_cuda(pretend_gpu.loaded_by_clef, folder, [*load_file(folder / "joint_head.safetensors"), *kept]) == kept


def question(state, number=0, keep=True):
    return [*state, *[number] * 40], len(state) if keep else 0, len(state)


def state(length, first=0):
    return list(range(first, first + length))


@pytest.fixture
def steps(on_cuda, jade_hybrid):
    return partial(on_cuda, pretend_gpu.schedule, jade_hybrid)


@pytest.mark.vllm
@pytest.mark.parametrize("end", [256, BLOCK, 2 * BLOCK + 256, 3 * BLOCK - 64])
def test_questions_about_new_states_take_two_steps_and_share_them(steps, end):
    one, other = state(end), state(end, first=1)
    wave = [question(one, 0), question(one, 1), question(other, 0), question(other, 1), question(one, 2)]
    assert steps([wave]) == [{0: (0, end), 2: (0, end)}, dict.fromkeys(range(5), (end, end + 40))]


@pytest.mark.vllm
@pytest.mark.parametrize("old", [256, BLOCK - 64])
def test_a_new_turn_takes_two_steps_also_across_a_blocks_end(steps, old):
    end = old + 128
    found = steps([[question(state(old))], [question(state(end), 0), question(state(end), 1)]])
    assert found == [{0: (old, end)}, {0: (end, end + 40), 1: (end, end + 40)}]


@pytest.mark.vllm
def test_a_question_about_a_cached_state_takes_one_step_and_is_not_kept(steps):
    asked = ([*state(BLOCK - 64), *[0] * 200], BLOCK - 64, BLOCK - 64)
    assert steps([[asked], [asked]]) == [{0: (BLOCK - 64, BLOCK + 136)}]


@pytest.mark.vllm
def test_turns_of_one_transcript_that_arrive_together_copy_no_block_that_is_not_filled_yet(steps):
    found = steps([[question(state(end)) for end in (256, 1280, 1024)]])
    assert {number: end for step in found for number, (_, end) in step.items()} == {0: 296, 1: 1320, 2: 1064}


@pytest.mark.vllm
def test_a_prompt_that_keeps_nothing_takes_one_step_each_time(steps):
    asked = question(state(2 * BLOCK), keep=False)
    assert steps([[asked], [asked]]) == [{0: (0, 2 * BLOCK + 40)}]


@pytest.mark.vllm
def test_a_long_state_that_comes_back_with_another_ending_resumes_from_its_last_block(steps):
    opening, end = state(5 * BLOCK), 5 * BLOCK + 256
    found = steps([[question([*opening, *[1] * 256])], [question([*opening, *[2] * 256])]])
    assert found == [{0: (5 * BLOCK, end)}, {0: (end, end + 40)}]


@pytest.mark.vllm
def test_a_long_state_is_kept_at_its_last_block_however_its_steps_fall(steps):
    waves = [[forked(4 * BLOCK, ending)] for ending in (1, 2)]
    assert steps(waves, device="cpu")[0] == {0: (4 * BLOCK, 4 * BLOCK + 256)}


@pytest.mark.vllm
def test_when_the_prompt_that_computes_a_state_is_cancelled_the_next_takes_over(steps):
    long, end = state(5 * BLOCK + 256), 5 * BLOCK + 256
    found = steps([[question(long, number) for number in range(3)]], 0)
    assert found == [{0: (0, 5 * BLOCK)}, {1: (5 * BLOCK, end)}, {1: (end, end + 40), 2: (end, end + 40)}]


def forked(fork, ending, length=256):
    return question([*state(fork), *[ending] * length])


@pytest.mark.vllm
@pytest.mark.parametrize("fork", [128, BLOCK - 64, BLOCK, BLOCK + 192])
def test_states_that_arrive_together_compute_their_opening_once_and_keep_it(steps, fork):
    wave, end = [forked(fork, ending) for ending in (1, 2)], fork + 256
    assert steps([wave]) == [{0: (0, fork)}, dict.fromkeys((0, 1), (fork, end)), dict.fromkeys((0, 1), (end, end + 40))]
    assert steps([wave, [forked(fork, 3)]])[0] == {0: (fork, end)}


@pytest.mark.vllm
def test_the_second_state_with_an_opening_keeps_it_for_the_third(steps):
    assert steps([[forked(320, ending)] for ending in (1, 2, 3)])[0] == {0: (320, 576)}


@pytest.mark.vllm
def test_a_short_opening_is_kept_once_several_states_have_had_it_even_if_they_are_not(steps):
    waves = [[question([*state(64), *[ending] * 64], keep=False)] for ending in (1, 2, 3, 4)]
    assert [steps(waves[:count])[0] for count in (2, 3, 4)] == [{0: (0, 168)}, {0: (0, 64)}, {0: (64, 168)}]


@pytest.mark.vllm
def test_on_a_cpu_the_first_state_of_a_burst_learns_of_its_fork_in_time(steps):
    found = steps([[forked(1024, 1)]], late=[forked(1024, 2)], device="cpu")
    assert found[:3] == [{0: (0, 256)}, {0: (256, 1024)}, {0: (1024, 1280), 1: (1024, 1280)}]
    assert steps([[forked(1024, 1), question(state(640, first=1))]], device="cpu")[0] == {0: (0, 1280), 1: (0, 640)}


@pytest.mark.vllm
def test_a_prompt_waits_for_an_attention_block_that_it_shares(steps):
    other = question([*state(BLOCK), 1], keep=False)
    assert steps([[question(state(BLOCK + 256)), other]])[0] == {0: (0, BLOCK + 256)}


@pytest.fixture
def faults(on_cuda, jade_hybrid):
    return partial(on_cuda, pretend_worker.faults, jade_hybrid)


@pytest.mark.vllm
@pytest.mark.parametrize("seeds", [range(5, 10), pytest.param(range(10, 150), marks=pytest.mark.long)], ids=len)
@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"checkpoints": False},
        {"checkpoints": False, "device": "cpu"},
        {"blocks": 40},
        {"block": 576, "blocks": 1400},
        {"engine_args": WITHOUT_OURS},
    ],
    ids=["usual", "no checkpoints", "as on a CPU", "small cache", "small blocks", "vLLM's scheduler"],
)
def test_under_random_traffic_every_prompt_ends_and_reads_only_its_own_tokens(faults, seeds, setup):
    assert faults(seeds, **setup) == {}


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("wrong_at_a_states_end", "a prompt resumes from a wrong snapshot"),
        ("wrong_at_a_blocks_end", "a prompt resumes from a wrong snapshot"),
        ("wrong_in_the_next_step", "block copies are chained"),
    ],
)
def test_the_model_of_the_worker_finds_each_planted_fault(faults, fault, found):
    engine_args = {"scheduler_cls": f"tests.runtime.engines.faulty_scheduler.{fault}"}
    assert found in faults(range(8, 10), engine_args, checkpoints=False).values()


@pytest.mark.vllm
def test_vllms_own_scheduler_chains_block_copies_if_it_gets_our_unit(faults):
    assert "block copies are chained" in faults(range(5, 10), WITHOUT_OURS, forced_unit=64).values()


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("single_type_kv_cache_manager:MambaManager", "cached_blocks_this_step"),
        ("single_type_kv_cache_manager:MambaManager", "_pending_cow_copies"),
        ("kv_cache_manager:KVCacheManager", "take_kv_cache_block_copies"),
        ("kv_cache_manager:KVCacheManager", "new_step_starts"),
        ("sched.scheduler:Scheduler", "_mamba_block_aligned_split"),
        ("sched.scheduler:Scheduler", "_handle_blocked_waiting_request"),
        ("sched.scheduler:Scheduler", "max_num_active_reqs"),
    ],
)
def test_the_scheduler_does_not_start_on_a_vllm_that_lacks_a_name(on_cuda, jade_hybrid, owner, name):
    with pytest.raises((AttributeError, ResourceError), match=name):
        on_cuda(pretend_gpu.start_without, jade_hybrid, f"vllm.v1.core.{owner}", name)


@pytest.fixture
def arguments(checkpoint, monkeypatch):
    def make(capability, weights=checkpoint.weights, **settings):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        return engine_args(weights, ModelSettings(model="m", **settings), "cuda", hybrid=True)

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


def test_on_a_cpu_a_user_may_have_a_worker_extension_unless_the_checkpoint_needs_ours(
    open_checkpoint, llama, checkpoint
):
    settings = ModelSettings(model="m", engine_args=(given := {"worker_extension_cls": "mine.Extension"}))
    assert engine_args(open_checkpoint(llama).weights, settings, "cpu", hybrid=False).items() >= given.items()
    with pytest.raises(SettingsError, match="cannot set worker_extension_cls"):
        engine_args(checkpoint.weights, settings, "cpu", hybrid=False)


@pytest.mark.parametrize(
    "given",
    [
        WITHOUT_OURS,
        WITHOUT_OURS | {"prefix_match_unit": 32},
        {"scheduler_cls": "builtins.object"},
        {"speculative_config": {"method": "ngram"}},
        {"spec_method": "ngram"},
    ],
    ids=str,
)
def test_the_unit_is_dropped_whenever_our_scheduler_is_off(arguments, given):
    assert arguments(A100)["prefix_match_unit"] == 64
    assert "prefix_match_unit" not in arguments(A100, engine_args=given)


def test_a_users_overrides_keep_the_float32_head_unless_they_name_another(arguments):
    for given, expected in [({"rope_theta": 5}, "float32"), ({"head_dtype": "model"}, "model")]:
        overrides = arguments(A100, engine_args={"hf_overrides": given})["hf_overrides"]
        assert overrides == given | {"head_dtype": expected}


@pytest.mark.parametrize(("scales", "dtype"), [("lm_head.scales", None), ("model.layers.0.mlp.scales", "float32")])
def test_only_a_head_that_is_itself_quantized_stays_in_the_models_type(
    arguments, open_checkpoint, llama, copy_of, scales, dtype
):
    weights = open_checkpoint(folder := copy_of(llama)).weights
    save_file({scales: torch.ones(1)}, folder / "model.safetensors")
    weights = dataclasses.replace(weights, backbone=dataclasses.replace(weights.backbone, quantized=True))
    assert arguments(A100, weights).get("hf_overrides", {}).get("head_dtype") == dtype
