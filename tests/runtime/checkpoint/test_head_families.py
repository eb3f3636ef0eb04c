"""How NLI, Laya, Kev, Clef, a LoRA and transformers' format are recognised, and what is refused."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from sayso import CheckpointError, Decider, SettingsError
from tests import families, samples, templates
from tests.commands import ROOT, environment
from tests.releases import edit_json
from tests.tickets import invoke


@pytest.fixture
def copy(release_of, copy_of):
    return lambda name: copy_of(release_of(name))


def edit_head(folder, **changes):
    torch.save(torch.load(folder / "head.pt") | changes, folder / "head.pt")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nli-bert", ("nli", 512, "text", False, False, False)),
        ("laya-small", ("laya", 1024, "text", False, False, False)),
        ("kev", ("kev", 8192, "text", True, False, True)),
        ("kev-whole", ("kev", 8192, "text", True, False, True)),
        ("clef", ("clef", 8192, "text+image", False, True, True)),
        ("decider-images", ("decider", 8192, "text+image", True, False, True)),
        ("lora", ("lora", 8192, "text", True, False, False)),
    ],
)
def test_inspect_shows_the_format_that_the_files_decide(release_of, name, expected):
    shown = json.loads(invoke(f"inspect {release_of(name)} --json"))
    fields = ("format", "context_limit_tokens", "input_mode", "shares_prefixes", "answers_jointly", "calibrated")
    assert tuple(shown[field] for field in fields) == expected


@pytest.mark.parametrize(
    ("name", "file", "field", "value"),
    [
        ("nli-bert", "config.json", "label2id", {"negative": 0, "positive": 1}),
        ("laya-small", "rl_agent_config.json", "option_layout", "parallel"),
        ("laya-small", "rl_agent_config.json", "head_layers", None),
        ("laya-small", "rl_agent_config.json", "temperature", [1, 1]),
        ("laya-small", "rl_agent_config.json", "temperature_by_options", {"choice:2": "hot"}),
        ("clef", "joint_head_config.json", "hidden_size", 4096),
        ("clef", "joint_head_config.json", "gating", True),
        ("clef", "config.json", "architectures", ["Qwen3OmniMoeThinkerForConditionalGeneration"]),
        ("lora", "adapter_config.json", "task_type", "SEQ_CLS"),
        ("lora", "adapter_config.json", "use_dora", True),
        ("lora", "adapter_config.json", "base_model_name_or_path", "/no/such/folder"),
    ],
)
def test_an_unsupported_configuration_is_refused_by_field(copy, open_checkpoint, name, file, field, value):
    edit_json((folder := copy(name)) / file, **{field: value})
    with pytest.raises(CheckpointError, match=f"{file}: {field}"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"option_isolation": True}, "option_isolation"),
        ({"special_embeddings": True}, "special_embeddings"),
        ({"weights": "full"}, "has adapter_config.json"),
        ({"temperature": 0}, "temperature"),
        ({"head_dim": 128}, r"q.weight with the shape \(128, 256\)"),
    ],
)
def test_a_kev_that_would_answer_wrongly_is_refused(copy, open_checkpoint, changes, message):
    edit_head(folder := copy("kev"), **changes)
    with pytest.raises(CheckpointError, match=f"head.pt: .*{message}"):
        open_checkpoint(folder)


def test_kevs_pickle_runs_no_code(copy, open_checkpoint, tmp_path):
    class Writes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_head(folder := copy("kev"), note=Writes())
    with pytest.raises(CheckpointError, match="tensors and plain values alone"):
        open_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def test_an_nli_model_that_a_cross_encoder_has_saved_answers_as_the_original(release_of, tmp_path):
    def answers(folder, state):
        with Decider(folder) as decider:
            return decider.decide(state, samples.mixed()).answers

    code = "import sys, sentence_transformers as st; st.CrossEncoder(sys.argv[1]).save_pretrained(sys.argv[2])"
    command = [sys.executable, "-c", code, original := release_of("nli-bert"), tmp_path]
    subprocess.run(command, env=environment(PYTHONPATH=ROOT / ".cache/scikit-learn"), check=True)
    assert answers(tmp_path, "A wet box.") == answers(original, "A wet box.")
    edit_json(tmp_path / "config_sentence_transformers.json", prompts={"ask": "query: "}, default_prompt_name="ask")
    assert answers(tmp_path, "A wet box.") == answers(original, "query: A wet box.")


def test_a_head_that_does_not_match_its_config_is_refused(release_of, tmp_path):
    edit_json((clef := shutil.copytree(release_of("clef"), tmp_path / "a")) / "joint_head_config.json", layers=1)
    edit_json(
        (laya := shutil.copytree(release_of("laya-small"), tmp_path / "b")) / "rl_agent_config.json", head_layers=3
    )
    for folder, message in ((clef, r"holds layers\.1"), (laya, r"should hold head\.layers\.2")):
        with pytest.raises(CheckpointError, match=message):
            Decider(folder, engine="transformers")


@pytest.mark.parametrize(
    ("file", "fields", "named"),
    [
        ("judge_config.json", {"softcap": 30}, "GEV"),
        ("lev_release.json", {}, "Lev"),
        ("schema_config.json", {}, "Nimble"),
        ("helper/shim.py", {}, "OpenJev"),
        ("jevk5_config.json", {}, "JevK5"),
        ("joint_head.safetensors", {}, "Clef"),
        ("config.json", {"auto_map": {"AutoModel": "modeling_d1.D1Model"}}, "d1"),
        ("config.json", {"architectures": ["JevForDecision"]}, "transformers has saved"),
        ("config.json", {"knowline_config": {}}, "KnowLine"),
        ("config.json", {"modeling_overrides": {"n_slots": 8}}, "slot"),
        ("config.json", {"baseten_modeling_overrides": {"n_slots": 8}}, "slot"),
        ("config.json", {"architectures": ["Qwen3_5ForSlotDecision"]}, "slot"),
        ("config.json", {"architectures": ["Gemma4ForSlotDecision"]}, "slot"),
        ("config.json", {"architectures": ["NemotronForDecision"]}, "Nemotron Decision"),
        ("config.json", {"architectures": ["KananaVDecideModel"]}, "Kanana"),
        ("config.json", {"architectures": ["DiffusionGemmaForBlockDiffusion"]}, "DiffusionGemma"),
        ("config.json", {"architectures": ["ClefFlashForJointSchema"]}, "Clef"),
        ("config.json", {"architectures": ["ClefOmniForJointSchema"]}, "Clef"),
        ("config.json", {"joint_head_config": {"width": 64}}, "Clef"),
        ("config.json", {"architectures": ["D3ForSequenceClassification"]}, "d3"),
        ("config.json", {"decision_config": {"format_version": 1}}, "d3"),
        ("config.json", {"architectures": ["NewDeciderModel"]}, "unknown kind"),
    ],
)
@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_decision_model_that_cannot_be_served_is_named(
    llama, release_of, copy_of, open_checkpoint, file, fields, named, is_adapter
):
    (path := (folder := copy_of(release_of("lora") if is_adapter else llama)) / file).parent.mkdir(exist_ok=True)
    (edit_json if path.exists() else families.write_json)(path, **fields)
    with pytest.raises(CheckpointError, match=f"{file}: this marks .*{named}"):
        open_checkpoint(folder)


def test_a_marker_that_is_null_marks_nothing(llama, copy_of, open_checkpoint):
    edit_json((folder := copy_of(llama)) / "config.json", knowline_config=None, modeling_overrides=None)
    assert open_checkpoint(folder).family.format == "instruct"


def test_d1_is_told_from_its_base_by_the_prompt_that_it_ships(llama, copy_of, open_checkpoint):
    ((folder := copy_of(llama)) / "prompt.py").touch()
    assert open_checkpoint(folder).family.format == "instruct"
    edit_json(folder / "config.json", model_type="lfm2_vl")
    with pytest.raises(CheckpointError, match=r"prompt\.py: this marks d1"):
        open_checkpoint(folder)


def test_nemotron_decision_is_named_though_it_has_a_template(llama, open_checkpoint, tmp_path):
    folder = templates.release(tmp_path, llama, templates.ONE_EACH)
    edit_json(folder / "config.json", architectures=["NemotronForDecision"])
    with pytest.raises(CheckpointError, match="Nemotron Decision"):
        open_checkpoint(folder)


def test_gev_is_named_though_it_has_jevs_files(copy, open_checkpoint):
    edit_json((folder := copy("jev")) / "config.json", model_type="gemma4")
    with pytest.raises(CheckpointError, match="GEV"):
        open_checkpoint(folder)


def test_a_decision_model_with_only_a_chat_models_files_is_known_by_its_name(llama, open_checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match="its name: this marks OneJev"):
        open_checkpoint(shutil.copytree(llama, tmp_path / "OneJev-4B"))


def test_a_lora_over_a_decision_model_is_not_asked_as_a_chat_model(release_of, open_checkpoint):
    with pytest.raises(CheckpointError, match="of the decider family"):
        open_checkpoint(release_of("lora-hybrid"), base_model=str(release_of("decider")))


def test_a_lora_uses_its_own_chat_template_and_takes_a_chat_models_settings(copy, open_checkpoint, make_request):
    folder, request = copy("lora"), make_request("A box.", {"q": samples.choice(4)})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / "base" / name, folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %} Tuned:\n\n")
    checkpoint = open_checkpoint(folder, rotations=2)
    assert [checkpoint.family.tokenizer.decode(p.tokens)[-8:] for p in checkpoint.prompts(request)] == [" Tuned:\n"] * 2


@pytest.mark.parametrize(
    ("template", "config", "message"),
    [
        ("{{ state }}{{ ''.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ state }}{{ question.options.append('x') }}", {}, "unsafe"),
        ("{{ state }}{% include 'config.json' %}", {}, "template fails"),
        ("{{ state }}{% if %}", {}, "template fails"),
        ("{{ state }}{% for o in question.options %}{{ o }}<|mark|>{% endfor %}", {}, "2 marks for 1 questions"),
        ("{{ question.instructions }}:<|mark|>{{ state }}", {}, "does not write the state before the mark"),
        ("{{ state }}{{ '<|im_' ~ 'end|>' }}", {}, "kept apart"),
        ("{{ state }}", {"labels": {"noul": ["certainly so", "No"]}}, "labels.noul should be distinct single"),
        ("{{ state }}", {"labels": ["1", "2"]}, "labels should map"),
        ("{{ state }}", {"labels": {"Choice": ["1", "2"]}}, "labels should map"),
        ("{{ state }}", {"noul_options": ["yes", "no"]}, "noul_options"),
        ("{{ state }}", {"temperature": {"noul": -1}}, "temperature.noul"),
    ],
)
def test_a_template_is_sandboxed_and_checked(llama, open_checkpoint, tmp_path, template, config, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(templates.release(tmp_path, llama, template, **config))


def test_a_template_may_use_transformers_own_tags(llama, open_checkpoint, tmp_path):
    template = "{% generation %}{{ state }}{% endgeneration %} {{ question.instructions }}"
    assert not open_checkpoint(templates.release(tmp_path, llama, template)).family.answers_jointly


def test_a_joint_template_is_refused_on_a_model_that_caps_its_logits(llama, open_checkpoint, tmp_path):
    folder = templates.release(tmp_path, llama, templates.JOINT)
    edit_json(folder / "config.json", model_type="granite")
    with pytest.raises(CheckpointError, match="all the questions in one prompt runs only on"):
        open_checkpoint(folder)


def test_a_loras_tokenizer_must_fit_its_base_and_may_lack_a_chat_template(copy, open_checkpoint):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained((folder := copy("lora")) / "base")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    assert open_checkpoint(folder).family.format == "lora"
    tokenizer.add_tokens(["sayso"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(CheckpointError, match="has 49153 tokens, and the base model has embeddings for 49152"):
        open_checkpoint(folder)


def test_a_template_that_shows_names_answers_jointly(llama, open_checkpoint, tmp_path):
    assert open_checkpoint(templates.release(tmp_path, llama, "{{ state }} {{ question.name }}")).family.answers_jointly


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nli-bert", {"engine": "vllm"}, "only the transformers engine"),
        ("laya-small", {"rotations": 2}, "rotations is for a chat model"),
        ("kev", {"engine": "llama-server", "engine_url": "http://127.0.0.1:1"}, "reads hidden states"),
        ("decider-images", {"image_args": {"do_resize": False}}, "image_args is not for"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(release_of, open_checkpoint, name, settings, message):
    with pytest.raises(SettingsError, match=message):
        open_checkpoint(release_of(name), **settings)


def test_layas_context_can_be_raised_to_its_encoders(release_of, open_checkpoint):
    assert open_checkpoint(release_of("laya-small"), context_limit=8192).weights.context_limit == 8192
    with pytest.raises(SettingsError, match="at most 8192"):
        open_checkpoint(release_of("laya-small"), context_limit=8193)


def test_decider_without_images_needs_no_vision_weights(copy):
    ((folder := copy("decider-images")) / "vision/visual.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"visual\.safetensors: the file is missing"):
        Decider(folder, engine="transformers")
    with Decider(folder, engine="transformers", max_images=0) as decider:
        assert decider.provenance.input_mode == "text"
