"""The dialect that Cohere, Jina and vLLM share: `POST /v1/rerank`. The query is the state, and a document a noul."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from sayso.core import decision
from sayso.core.answers import is_absent
from sayso.core.questions import CheckedContent, Text
from sayso.errors import InvalidRequestError, Problem, TooLongError, UnsupportedRequestError
from sayso.server.body.reading import off_loop_if_large, read_query
from sayso.server.handler import RequestHandler, documented, reply
from sayso.server.observe import exchange

# A cross-encoder reads only the document, and any other model this question with it.
QUESTION = "Is this document relevant to the query that is given as the state?"
_EXAMPLE: dict[str, Any] = {
    "query": "How do I get a refund?",
    "documents": ["We ship within two days.", "Returns are refunded within a week."],
}


class RerankRequest(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: Text | None = Field(None, description="A model, a route or an alias. It may be left out.")
    query: Text
    documents: list[CheckedContent] = Field(
        min_length=1, max_length=decision.MAX_QUESTIONS, description="Each is text, or an object with the rank_fields."
    )
    top_n: Annotated[int, Field(ge=0)] | None = Field(None, description="How many results to return; 0 means all.")
    rank_fields: Annotated[list[Text], Field(max_length=64)] | None = Field(
        None, description="The fields of an object that are read. By default that is text."
    )
    return_documents: bool | None = Field(None, description="Unless it is false, each result has its document.")

    def to_request(self) -> decision.Request:
        sides: dict[str, decision.Content | None] = {"false": None, "true": None}
        questions = (
            decision.Question(f"documents[{at}]", "noul", {"question": QUESTION, "document": self._text(at)}, sides)
            for at in range(len(self.documents))
        )
        return decision.Request(self.query, tuple(questions))

    def _text(self, at: int) -> str:
        if isinstance(document := self.documents[at], str):
            return document
        fields = list(dict.fromkeys(self.rank_fields or ["text"]))
        if not isinstance(document, dict) or any(document.get(name) is None for name in fields):
            message = "A document should be text, or an object with each of the rank_fields, by default text"
            raise InvalidRequestError([Problem(loc=["documents", at], msg=message, type="missing")])
        texts = {name: decision.as_text(document[name]) for name in fields}
        return "\n".join(f"{name}: {text}" if len(texts) > 1 else text for name, text in texts.items())


class RerankResult(BaseModel):
    index: int = Field(description="The document's position in the request.")
    relevance_score: float = Field(description="From 0 to 1.")
    document: dict[str, Any] | None = Field(None, exclude_if=is_absent)


class RerankUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class RerankResponse(BaseModel):
    id: str
    model: str
    results: list[RerankResult] = Field(description="The most relevant is first.")
    usage: RerankUsage


def _results(query: RerankRequest, result: decision.Result) -> list[RerankResult]:
    scores = [yes for _, yes in result.probabilities]
    ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: query.top_n or None]
    results = [RerankResult(index=at, relevance_score=scores[at]) for at in ranked]
    for each in results if query.return_documents is not False else ():
        each.document = sent if isinstance(sent := query.documents[each.index], dict) else {"text": sent}
    return results


def routes(handler: RequestHandler) -> APIRouter:
    router, document = APIRouter(), documented(RerankRequest, RerankResponse)

    @router.post("/v2/rerank", summary="The same as /v1/rerank, at the path of Cohere's newer client", **document)
    @router.post("/v1/rerank", summary="Rank documents by their relevance to a query", **document)
    async def rerank(http: Request) -> Response:
        query = await read_query(http, RerankRequest)
        handler.choose_route(http, query.model)
        try:
            answered = await handler.decide(http, await off_loop_if_large(http, query.to_request))
        except TooLongError as error:
            raise TooLongError(
                f"{error} The query is the state, each document is a question, and none is cut."
            ) from None
        except UnsupportedRequestError as error:
            if not error.lacks_fit:
                raise
            raise UnsupportedRequestError(
                "This model cannot rank documents. In the field model, name a reranker or a model that answers nouls."
            ) from None
        tokens = answered.result.usage.input_tokens
        response = RerankResponse(
            id=exchange(http.scope).id,
            model=answered.model,
            results=_results(query, answered.result),
            usage=RerankUsage(prompt_tokens=tokens, total_tokens=tokens),
        )
        return reply(answered, response.model_dump_json())

    return router
