"""A classifier for natural language inference. The state is the premise, and each option makes a hypothesis."""

from collections.abc import Iterator

from sayso.core.decision import KINDS, Question, Request
from sayso.runtime.checkpoint.backbone import CONFIG
from sayso.runtime.formats.encoders import Classifying
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts import hypotheses
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.release import Config

# The order of the two scores that the classifier gives for a prompt.
_AGAINST, _ENTAILED = 0, 1


class Nli(Classifying):
    format = "nli"
    untrained_types = KINDS
    writes_prose = True

    def read(self) -> None:
        config = Config(self.source, CONFIG)
        named = config.get("label2id") or {name: at for at, name in config.get("id2label").items()}
        ids = {str(name).lower(): int(at) for name, at in named.items()}
        entailed = [at for name, at in ids.items() if name.startswith("entail")]
        against = [
            at for name, at in ids.items() if name.startswith("contra") or (len(ids) == 2 and at not in entailed)
        ]
        if len(entailed) != 1 or len(against) != 1:
            raise config.refuse(
                f"label2id has {', '.join(list(ids)[:5])}. A classifier for natural language inference should have "
                "the class entailment, and contradiction or one other"
            )
        self.read_network(against + entailed, is_pair=True)

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        premise = self.first_of_pair(request.state)
        for texts, columns in map(_hypotheses, request.questions):
            yield Plan(self.pairs(premise, texts), columns=columns)


def _competing(texts: list[str]) -> tuple[list[str], tuple[int, ...]]:
    """Returns the hypotheses, and the columns of the scores that compete."""
    return texts, tuple(2 * at + _ENTAILED for at in range(len(texts)))


def _hypotheses(question: Question) -> tuple[list[str], tuple[int, ...]]:
    if question.kind != "noul":
        return _competing(hypotheses.of_options(question))
    # The state entails a claim or contradicts it. A description of no is a rival claim.
    claim, rival = hypotheses.of_noul(question)
    if claim and rival:
        return _competing([rival, claim])
    return ([claim], (_AGAINST, _ENTAILED)) if claim else ([rival], (_ENTAILED, _AGAINST))
