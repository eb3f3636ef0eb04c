"""A fine-tuned classifier. It reads the state alone, and its classes are the options of its one question.

That is a choice, or a set if the model was trained with several labels for a text.
"""

import dataclasses

from sayso.core.decision import MAX_LEARNED_OPTIONS, Kind, Question, Request, as_text
from sayso.core.saved import SavedQuestion
from sayso.runtime.calibration.fits import ServedFits, unknown_name
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint.backbone import CONFIG
from sayso.runtime.formats.encoders import Classifying
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.release import Config
from sayso.runtime.formats.sentence_transformers import MODULES
from sayso.runtime.formats.table import MULTI_LABEL, class_names

NAME = "label"
_CLASSES_SHOWN = 100


class Classifier(Classifying):
    format = "classifier"
    reads_state_alone = True

    def read(self) -> None:
        config, names = Config(self.source, CONFIG), class_names(self.source)
        config.require({"problem_type": (None, "single_label_classification", MULTI_LABEL)})
        kind: Kind = "set" if config.get("problem_type") == MULTI_LABEL else "choice"
        self.supported_types, self._scale = (kind,), Scale(1.0, independent=kind == "set")
        if config.get("sentence_transformers") or self.source.has(MODULES):
            raise config.refuse("this CrossEncoder classifies pairs of texts, and is no reranker or NLI classifier")
        self._columns = {name: at for at, name in enumerate(names)}
        if not len(names) == len(self._columns) <= MAX_LEARNED_OPTIONS:
            raise config.refuse(f"id2label should give at most {MAX_LEARNED_OPTIONS} classes a different name each")
        self._own, self.max_options = Question(NAME, kind, None, dict.fromkeys(names)), len(names)
        shown = ", ".join(map(repr, names[:_CLASSES_SHOWN])) + (" and more" if len(names) > _CLASSES_SHOWN else "")
        self.scope = f"without one this classifier answers only its saved question {NAME!r}, a {kind} among {shown}"
        self.read_network(range(len(names)), is_pair=False)

    def supports(self, question: Question) -> bool:
        return question.kind == self._own.kind and question.options.keys() == self._columns.keys()

    def worded(self, question: Question, fits: ServedFits | None) -> Question:
        """The model reads no wording, so every way to ask its question reaches the fit that calibrates it."""
        if not question.options:
            if question.saved in (saved := fits.file.saved_questions() if fits else {}):
                return question
            if question.saved != NAME:
                raise unknown_name(question, list(dict.fromkeys([NAME, *saved])))
            return dataclasses.replace(self._calibrated(fits), name=question.name, saved=NAME)
        if not (fits and self.supports(question)) or ((own := fits.match(question.named(""))) and own.fit.question):
            return question
        wording = self._calibrated(fits)
        options = {name: wording.options[name] for name in question.options}
        return dataclasses.replace(question, instructions=wording.instructions, options=options)

    def _calibrated(self, fits: ServedFits | None) -> Question:
        """Returns its question in the wording of the newest fit that calibrates it, if there is one."""
        fitted = (f.asked.question(NAME, f.type) for f in (fits.file.fits if fits else ()) if f.asked and not f.head)
        return next(filter(self.supports, fitted), self._own)

    def saved_questions(self, fits: ServedFits | None, model: str) -> list[SavedQuestion]:
        saved, own = super().saved_questions(fits, model), self._calibrated(fits)
        if any(question.name == NAME for question in saved):
            return saved
        match = fits.match(own.named("")) if fits else None
        wording = match.loaded.wording() if match and match.fit.asked else own.written()
        return [SavedQuestion(name=NAME, model=model, earlier=[], **wording), *saved]

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """A prompt with a mark gets the classes' scores, and one without gets the state's features."""
        [state] = self.alone([as_text(request.state)])
        marked = dataclasses.replace(state, marks=(0,))
        return [
            Plan([marked], self._scale, columns=tuple(map(self._columns.__getitem__, q.options)))
            if self.supports(q)
            else Plan([state])
            for q in request.questions
        ]
