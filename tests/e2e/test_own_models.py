"""A real classifier, a real reranker and a learned ModernBERT in one catalog, against their makers' code."""

import json
import subprocess
import sys

import pytest
from scipy.special import softmax

import sayso
from sayso.runtime.calibration.file import Calibration
from tests import releases
from tests.commands import ROOT, environment, serving
from tests.head_families import CLASSIFIER, MODERNBERT, RERANKER
from tests.oracle import vector

pytestmark = [pytest.mark.long, pytest.mark.model]

REVIEWS = ["A warm and funny film.", "I want my two hours back.", "It is a film.", "Not bad, not good. " * 60]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin has 3,520,031 registered inhabitants.",
    "Some two million people live in Paris.",
    "Many people who live in Berlin cycle to work. " * 30,
]
ENDINGS = {"billing": "Please refund the double charge.", "shipping": "The courier has lost my parcel."}
CROSS_ENCODER = """
import json, sys, torch
from sentence_transformers import CrossEncoder

scores = CrossEncoder(sys.argv[1], device="cpu").predict(json.load(sys.stdin), activation_fn=torch.sigmoid)
print(json.dumps(scores.tolist()))
"""


def email(words, seed, team):
    """Only its last sentence says which team it is for."""
    return "We wrote to you last week about this order. " * (words // 9) + f"Order {seed}. {ENDINGS[team]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the catalog. A server under test may download nothing, so each model is loaded here first."""
    import pandas

    folder = tmp_path_factory.mktemp("catalog")
    for name in (CLASSIFIER, RERANKER):
        sayso.Decider(name, dtype="float32").close()
    rows = [{"text": email(9 * (seed % 3), seed, team), "team": team} for seed in range(20) for team in ENDINGS]
    with sayso.Decider(encoder := releases.download(MODERNBERT), dtype="float32") as decider:
        sayso.learn(sayso.build_suite(pandas.DataFrame(rows), label="team"), decider).save(folder / "fits.json")
    models = {
        "sentiment": {"model": CLASSIFIER},
        "reranker": {"model": RERANKER},
        "emails": {"model": str(encoder), "calibration": "fits.json"},
    }
    (folder / "routes.yaml").write_text("steps: {cascade: [reranker, sentiment]}")
    config = {"models": models, "routes_file": "routes.yaml", "dtype": "float32", "deadline_seconds": 280}
    (folder / "sayso.yaml").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["--cluster", "--no-cluster"])
def server(request, folder):
    with serving("--config", "sayso.yaml", request.param, cwd=folder) as server:
        yield server


def test_the_classifier_agrees_with_the_pipeline_also_in_a_cascade(server):
    from transformers import pipeline

    expected = pipeline("text-classification", CLASSIFIER, device="cpu")(REVIEWS, top_k=None)
    for model in ("sentiment", "steps"):
        with sayso.Client(server.url, model=model) as client:
            decisions = client.decide_many(REVIEWS, {"label": "label"})
            assert [question.name for question in client.questions()] == ["label"]
        for decision, scores in zip(decisions, expected, strict=True):
            found = decision.answers["label"].probabilities
            assert found == pytest.approx({score["label"]: score["score"] for score in scores}, abs=1e-4)


def test_the_reranker_agrees_with_cross_encoder_through_coheres_client_and_langchains(server):
    import cohere
    from langchain_cohere import CohereRerank
    from langchain_core.documents import Document

    done = subprocess.run(
        [sys.executable, "-c", CROSS_ENCODER, RERANKER],
        input=json.dumps([[QUERY, document] for document in DOCUMENTS]),
        env=environment(PYTHONPATH=ROOT / ".cache/scikit-learn"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ranked = sorted(zip(DOCUMENTS, json.loads(done.stdout), strict=True), key=lambda pair: -pair[1])
    expected = [(document, pytest.approx(score, abs=1e-4)) for document, score in ranked]

    for kind in (cohere.Client, cohere.ClientV2):
        results = kind("any", base_url=server.url).rerank(model="reranker", query=QUERY, documents=DOCUMENTS).results
        assert [(DOCUMENTS[result.index], result.relevance_score) for result in results] == expected
    compressor = CohereRerank(model="reranker", cohere_api_key="any", base_url=server.url, top_n=len(DOCUMENTS))
    kept = compressor.compress_documents(list(map(Document, DOCUMENTS)), QUERY)
    assert [(document.page_content, document.metadata["relevance_score"]) for document in kept] == expected


def test_a_question_learned_on_modernbert_reads_all_of_three_thousand_words(server, folder):
    import torch
    from transformers import AutoModel, AutoTokenizer

    reply = server.ask(state := email(3000, 0, "billing"), {"team": "team"}, model="emails").json()
    tokens = AutoTokenizer.from_pretrained(encoder := releases.download(MODERNBERT))(state, return_tensors="pt")
    with torch.no_grad():
        features = AutoModel.from_pretrained(encoder)(**tokens).last_hidden_state[0].mean(0).numpy()
    [fit] = Calibration.read(folder / "fits.json").fits
    expected = softmax((fit.head.matrix() @ features + fit.head.intercepts) / fit.temperature)
    assert reply["usage"]["input_tokens"] == tokens["input_ids"].numel() > 3000
    assert vector(reply["answers"]["team"]) == pytest.approx(expected, abs=1e-4)
