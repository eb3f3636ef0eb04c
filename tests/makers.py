"""The makers' own code as an oracle. Each class gives a request's prompts as token ids, and its probabilities."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

from tests.commands import ROOT

# requirements/oracles.txt is installed here.
FOLDER = ROOT / ".cache/oracles"


def module(name):
    """The folder comes last on the path, so its release of transformers is not the one that is imported."""
    with mock.patch.object(sys, "path", [*sys.path, str(FOLDER)]):
        return importlib.import_module(name)


def kev(name):
    return module(f"ollajev._vendor.kev.{name}")


def clef():
    return module("clef_finetune.jsm").load_jsm()


class ZeroShot:
    """transformers' pipeline. The hypotheses are written here as docs/formats.md defines them."""

    def __init__(self, folder):
        from transformers import pipeline

        self.pipeline = pipeline("zero-shot-classification", model=str(folder), device="cpu")

    def _arguments(self, question):
        def text(value):
            parts = value.values() if isinstance(value, dict) else value
            return value if isinstance(value, str) else ", ".join(text(part) for part in parts if part)

        asked, criteria = question.get("instructions"), question.get("criteria") or {}
        if question["type"] == "noul":
            claim = " ".join(text(part) for part in (asked, criteria.get("true")) if part)
            return [*([text(criteria["false"])] if "false" in criteria else []), claim], "{}"
        if question["type"] == "choice":
            criteria = [f"{name}: {text(meaning)}" if meaning else name for name, meaning in criteria.items()]
        template = asked if asked and "{}" in asked else f"{asked} This example is {{}}." if asked else None
        return list(map(text, criteria)), template

    def _each(self, state, questions, call):
        from tests.oracle import text

        for labels, template in map(self._arguments, questions.values()):
            options = {"hypothesis_template": template} if template else {}
            yield labels, call(text(state), candidate_labels=labels, **options)

    def tokens(self, state, questions, images=()):
        pairs = self._each(state, questions, self.pipeline.preprocess)
        return [pair["input_ids"][0].tolist() for _, each in pairs for pair in each]

    def answers(self, state, questions, images=()):
        found = []
        for labels, result in self._each(state, questions, self.pipeline):
            scores = [result["scores"][result["labels"].index(label)] for label in labels]
            found.append(scores if len(scores) > 1 else [1 - scores[0], scores[0]])
        return found


class Laya:
    """The laya package, short of its rounding."""

    def __init__(self, folder):
        self.agent = module("laya").load(str(folder), device="cpu")

    def items(self, state, questions):
        internal = {name: self.agent._to_internal(question) for name, question in questions.items()}
        return self.agent._encode_state(state, list(questions), internal)

    def tokens(self, state, questions, images=()):
        return [item["ids"] for item in self.items(state, questions)]

    def answers(self, state, questions, images=()):
        from tests.oracle import vector

        with mock.patch.object(module("laya.agent"), "round", lambda value, _=None: value, create=True):
            return list(map(vector, self.agent.system_one(state, questions)["answers"].values()))


class Kev:
    def __init__(self, folder):
        import torch

        loading = kev("checkpoint")
        self.tokenizer, self.model = loading.load(str(folder), "cpu", loading.LoadOptions(dtype=torch.float32))

    def _encoded(self, state, questions):
        record, _ = kev("api").to_record(kev("api").SystemOneRequest(state=state, questions=questions))
        return kev("model").admit(self.model, self.tokenizer, record)

    def tokens(self, state, questions, images=()):
        state_ids, _, rows = kev("model").rows_of(self._encoded(state, questions))
        return [state_ids + row["ids"] for row in rows]

    def answers(self, state, questions, images=()):
        import torch

        with torch.inference_mode():
            return [logits.softmax(-1).tolist() for logits in self.model(self._encoded(state, questions))]


class Clef:
    def __init__(self, folder):
        import torch

        self.model, self.processor = clef().load_release_model(folder, "cpu", torch.float32)

    def tokens(self, state, questions, images=()):
        record = {"state": state, "questions": questions, "images": images}
        return [list(clef().encode_record(self.processor.tokenizer, record, processor=self.processor).input_ids)]

    def answers(self, state, questions, images=()):
        from tests.oracle import vector

        request = {"model": "clef", "state": state, "questions": questions, "images": images}
        with mock.patch.object(clef(), "round", lambda value, _=None: value, create=True):
            return list(map(vector, clef().systemone(self.model, self.processor, request)["answers"].values()))


class DeciderWithImages:
    """decider-ai's own reader of images. `images` maps placeholders to pictures, as that package needs."""

    def __init__(self, folder):
        import torch
        from decider.prompt import letter_ids
        from decider.vision_reader import VisionReader

        from tests.family_oracles import MakersDecider

        self.text = MakersDecider(folder)
        model = self.text.decider.m
        rows = model.lm.lm_head.weight[letter_ids(model.tok)]
        self.reader = VisionReader(SimpleNamespace(m=model, dev="cpu", tok=model.tok, W=rows), folder, torch.float32)

    def _rows(self, state, question, images):
        from decider.images import place_images
        from decider.systemone import render_state
        from decider.vision_reader import reference_text

        state, pictures = place_images(render_state(state), question, images, 16, reference_text)
        rows = self.text.rows(state, question)
        return rows, self.reader.add_images(rows, pictures)

    def tokens(self, state, questions, images=()):
        each = (self._rows(state, q, images)[0] if images else self.text.rows(state, q) for q in questions.values())
        return [row["ids"] for rows in each for row in rows]

    def answers(self, state, questions, images=()):
        from decider.temperature import for_items

        if not images:
            return [self.text.probabilities(state, question) for question in questions.values()]
        found = []
        for question in questions.values():
            [row], inputs = self._rows(state, question, images)
            # The reader rounds the pixels to bfloat16 whatever the model's dtype is.
            inputs = {**inputs, "pixel_values": SimpleNamespace(to=lambda *_, kept=inputs["pixel_values"]: kept)}
            temperature = for_items(self.text.decider.T, self.text.decider.T_by_type, [row])
            found.append(self.reader.score([row], inputs, temperature)[0][0, : row["nopts"][0]].tolist())
        return found


class Peft:
    """PEFT applies the adapter, and the prompt is that of any chat model."""

    def __init__(self, folder):
        import torch
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        from tests.oracle import Oracle

        self.oracle = Oracle(folder / "base")
        base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
        self.oracle.model = PeftModel.from_pretrained(base, folder).eval()

    def tokens(self, state, questions, images=()):
        return [self.oracle.prompt(state, question)[0] for question in questions.values()]

    def answers(self, state, questions, images=()):
        return [self.oracle.probabilities(state, question) for question in questions.values()]


ORACLES = {"nli": ZeroShot, "laya": Laya, "kev": Kev, "clef": Clef, "decider": DeciderWithImages, "lora": Peft}
