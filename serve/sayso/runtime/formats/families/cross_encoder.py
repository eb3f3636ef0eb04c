"""A reranker: a classifier that reads a query and a document together, and gives one score.

The state is the query, and each noul holds a document. The answer is the sigmoid of the score.
"""

from sayso.core.decision import Question, Request
from sayso.runtime.formats.encoders import Classifying
from sayso.runtime.formats.family import text_of
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import load_tokenizer


class CrossEncoder(Classifying):
    format = "cross-encoder"
    max_options = 2
    supported_types = ("noul",)
    scope = "without one a reranker answers only a noul, whose instructions are the document"

    def read(self) -> None:
        if load_tokenizer(self.source).chat_template:
            raise self.source.refuse("chat template", "a reranker that has one needs it, and Sayso writes plain pairs")
        self.read_network([0], is_pair=True)

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        prompts = self.pairs(self.first_of_pair(request.state), list(map(_document, request.questions)))
        return [Plan([prompt], columns=(None, 0)) for prompt in prompts]


def _document(question: Question) -> str:
    """`POST /v1/rerank` puts a document into an object, beside a question that is for the other families."""
    asked = question.instructions
    if isinstance(asked, dict) and isinstance(document := asked.get("document"), str):
        return document
    return " ".join(filter(None, (text_of(asked), text_of(question.options.get("true")))))
