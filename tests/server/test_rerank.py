"""`POST /v1/rerank`, on a cross-encoder and on a decision model."""

import cohere
import httpx
import pytest

from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server.dialects import rerank
from tests.server.conftest import Local, app_for

QUERY = "How do I get a refund?"
DOCUMENTS = ["We ship within two days.", "Returns are refunded within a week.", "Très bien 客户", "late " * 501]


@pytest.fixture(scope="module")
def expected(release_of):
    """The documents' positions and scores, best first."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = release_of("reranker")
    pairs = AutoTokenizer.from_pretrained(folder)([QUERY] * 4, DOCUMENTS, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0].sigmoid().tolist()
    return [(at, pytest.approx(scores[at], abs=1e-5)) for at in sorted(range(4), key=lambda at: -scores[at])]


@pytest.fixture
def recorded():
    return []


@pytest.fixture
def family():
    return "reranker"


@pytest.fixture
async def http(release_of, family, recorded, tmp_path):
    (keys := tmp_path / "keys").write_text("secret")
    settings = Settings(model=str(release_of(family)), aliases=["rerank-*"], api_keys_file=str(keys))
    replica = await Replica.load(settings, Limits())
    app = app_for(Local(replica), settings, lambda *sample: recorded.append(sample))
    headers = {"authorization": "Bearer secret"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sayso", headers=headers) as http:
        yield http
    replica.close()


def post(http, **fields):
    return http.post("/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS, **fields})


def ranking(response):
    return [(result["index"], result["relevance_score"]) for result in response.json()["results"]]


@pytest.mark.parametrize("kind", [cohere.AsyncClient, cohere.AsyncClientV2])
async def test_coheres_clients_get_the_models_own_ranking(http, expected, kind):
    client = kind("secret", base_url="http://sayso", httpx_client=http)
    ranked = await client.rerank(model="rerank-v3.5", query=QUERY, documents=DOCUMENTS, top_n=3)
    assert [(result.index, result.relevance_score) for result in ranked.results] == expected[:3]


async def test_documents_come_back_as_they_were_sent_unless_that_is_declined(http, expected):
    objects = [{"text": text, "id": at} for at, text in enumerate(DOCUMENTS)]
    plain, whole, bare = await post(http), await post(http, documents=objects), await post(http, return_documents=False)
    assert ranking(plain) == ranking(whole) == ranking(bare) == ranking(await post(http, top_n=0)) == expected
    best = expected[0][0]
    found = [response.json()["results"][0].get("document") for response in (plain, whole, bare)]
    assert found == [{"text": DOCUMENTS[best]}, objects[best], None]


async def test_rank_fields_choose_what_is_read(http):
    documents = ["title: Refunds\nyear: 2026", {"year": 2026, "title": "Refunds", "text": "Unread."}]
    (_, one), (_, other) = ranking(await post(http, documents=documents, rank_fields=["title", "year"]))
    assert one == pytest.approx(other, abs=1e-6)


async def test_a_document_that_is_too_long_is_named_and_not_cut(http):
    response = await post(http, documents=["Short.", "late " * 502], max_tokens_per_doc=100)
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")
    assert "'documents[1]' needs 513 tokens" in response.json()["detail"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"documents": []},
        {"documents": ["a"] * 4097},
        {"documents": ["a", {"image": "data:"}]},
        {"documents": [["a"]]},
        {"documents": [None]},
        {"query": None},
        {"top_n": -1},
    ],
    ids=lambda fields: str(fields)[:40],
)
async def test_a_broken_request_is_a_422_that_names_the_field(client, fields):
    response = await post(client, **fields)
    assert response.status_code == 422 and response.json()["detail"][0]["loc"][1] in fields


@pytest.mark.parametrize("family", ["sentence-bert", "classifier"])
async def test_a_model_that_cannot_rank_says_which_models_can(http):
    response = await post(http)
    assert response.status_code == 400 and "name a reranker" in response.json()["detail"]["message"]


async def test_keys_and_metrics_apply(http, recorded):
    assert (await post(http)).json()["usage"]["total_tokens"] > 501
    http.headers["authorization"] = "Bearer wrong"
    assert (await post(http)).status_code == 401
    requests = [labels[:2] for metric, _, *labels in recorded if metric is metrics.REQUESTS]
    assert requests == [["/v1/rerank", "200"], ["/v1/rerank", "401"]]


async def test_a_cross_encoder_answers_a_noul_that_holds_a_document_and_nothing_else(http, expected):
    def ask(question):
        return http.post("/v1/systemone", json={"state": QUERY, "questions": {"q": question}})

    best, score = expected[0]
    assert (await ask({"type": "noul", "instructions": DOCUMENTS[best]})).json()["answers"]["q"]["noul"] == score
    refused = await ask({"type": "choice", "criteria": {"a": None, "b": None}})
    assert refused.status_code == 400 and "a reranker answers only a noul" in refused.text


async def test_a_decision_model_gets_the_query_as_the_state_and_a_noul_for_each_document(client, ask):
    nouls = {
        text: {"type": "noul", "instructions": {"question": rerank.QUESTION, "document": text}}
        for text in DOCUMENTS[:3]
    }
    scores = [answer["noul"] for answer in (await ask(nouls, QUERY)).json()["answers"].values()]
    assert ranking(await post(client, documents=list(nouls))) == sorted(enumerate(scores), key=lambda pair: -pair[1])
