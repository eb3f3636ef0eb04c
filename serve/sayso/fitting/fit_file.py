"""Adds new fits to the calibration file that a command writes, so that one file can serve every question."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.core.decision import is_made_up
from sayso.errors import DataError
from sayso.runtime.calibration.file import Calibration, Fit
from sayso.runtime.calibration.fits import sorted_text
from sayso.runtime.calibration.source import MAX_BYTES

MODEL_FIELDS = ("model_id", "weights_sha256", "prompt_sha256", "rotations", "precision")


def read_earlier(path: Path) -> Calibration | None:
    try:
        return Calibration.read(path) if path.exists() else None
    except DataError as error:
        raise DataError(f"{path} exists, and is no calibration file to add to. Name another. {error}") from None


def _check_model(path: Path, file: Calibration, provenance: Mapping[str, Any]) -> None:
    has_prompts = file.has_prompts(provenance.get("prompt_sha256")) and file.rotations == provenance.get("rotations")
    if not (has_prompts and file.has_weights(provenance.get("model_id", ""), provenance.get("weights_sha256"))):
        raise DataError(f"{path} has another model's fits, which would be lost. Name another file.")
    if file.precision not in (None, precision := provenance.get("precision")):
        raise DataError(
            f"{path} has fits that were made in {file.precision}, and these are made in {precision}. A file has one "
            f"precision, so run the model in {file.precision}, or name another file."
        )


def check_room(path: Path, provenance: Mapping[str, Any] | None, questions: Collection[str]) -> None:
    """Refuses early, before hours of work, what `add` is sure to refuse for fits of these questions."""
    earlier = read_earlier(path)
    if earlier and provenance and any(fit.question not in questions for fit in earlier.fits):
        _check_model(path, earlier, provenance)


def add(
    path: Path,
    model: str,
    provenance: Mapping[str, Any],
    fits: Sequence[Fit],
    not_recommended: Sequence[Fit] = (),
    mode: int = 0o666,
) -> list[str]:
    """Writes the file, and says what became of its earlier fits. A new fit replaces its question's old one.

    One that is not recommended takes no question from an old one, because a server may be following the file.
    `mode` has the permissions of what the fits were made from.
    """
    earlier, kept, notes = read_earlier(path), [], []
    for old in earlier.fits if earlier else ():
        # Logged requests may hold several wordings under one name. The old fit's own wording comes first.
        rivals = sorted(fits, key=lambda fit: fit.question_sha256 != old.question_sha256)
        if not (new := next((fit for fit in rivals if _replaces(fit, old)), None)):
            if new := next((fit for fit in not_recommended if _wins_over(fit, old)), None):
                raise _not_recommended(path, new, old)
            kept.append(old)
        elif old.head and not new.head:
            raise DataError(f"{path} has a learned fit for {old.question!r}, which would be lost. Use another file.")
        elif new in not_recommended:
            raise _not_recommended(path, new, old)
        else:
            notes.append(f"The file's earlier fit {old.name} is replaced.{_losses(new, old)}")
    if earlier and kept:
        _check_model(path, earlier, provenance)
    fields = {name: provenance.get(name) for name in MODEL_FIELDS}
    fields |= {"format_version": Calibration.LATEST_VERSION, "model": model, "fits": [*fits, *kept]}
    if len(text := Calibration.of(fields, path).text()) > MAX_BYTES:
        raise DataError(f"{path} would be over the limit of {MAX_BYTES // 2**20} MiB. Learn fewer questions.")
    if earlier and documents.mode_from(path) & ~mode:
        notes.append(f"{path} is now as private as the rows that were fitted. Check that your server can read it.")
    documents.write(path, [text], mode)
    if kept:
        notes.append(
            f"The file keeps {', '.join(fit.name for fit in kept)}. A question's own fit wins over its type's."
        )
    return notes


def _not_recommended(path: Path, new: Fit, old: Fit) -> DataError:
    return DataError(
        f"The new fit {new.name} is not recommended, so {path} keeps its old one, {old.name}, and is unchanged. "
        "To have the new one, name another file."
    )


def _wins_over(new: Fit, old: Fit) -> bool:
    """Says whether a server would answer with `new` a question that it answers with `old` today."""
    if new.asked and old.asked:
        return sorted_text(new.asked.question("", new.type)) == sorted_text(old.asked.question("", old.type))
    return old.question is None and new.type == old.type


def _losses(new: Fit, old: Fit) -> str:
    losses = " It had a threshold, and answers will now have no x_act." if old.threshold and not new.threshold else ""
    if new.question_sha256 != old.question_sha256:
        losses += " It had another wording, which clients can no longer send under this name."
    return losses


def _replaces(new: Fit, old: Fit) -> bool:
    if new.question is None or old.question is None:
        return (new.type, new.question) == (old.type, old.question)
    is_chosen = not (is_made_up(new.question, new.type) or is_made_up(old.question, old.type))
    return (is_chosen and new.question == old.question) or new.question_sha256 == old.question_sha256
