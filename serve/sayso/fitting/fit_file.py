"""Adds fits to a calibration file and retires them. A server may be following it, so no change may do harm unasked."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.core.arguments import argument
from sayso.errors import DataError
from sayso.fitting.replacement import Candidate, Finding, harm_by_name, judge
from sayso.runtime.calibration.file import Calibration, Fit, folder_tokenizer
from sayso.runtime.calibration.fits import wordings
from sayso.runtime.calibration.source import MAX_BYTES

MODEL_FIELDS = ("model_id", "weights_sha256", "prompt_sha256", "rotations", "precision")


def read_earlier(path: Path) -> Calibration | None:
    try:
        return Calibration.read(path) if path.exists() else None
    except DataError as error:
        raise DataError(f"{path} exists, and is no calibration file to add to. Name another. {error}") from None


def _mismatch(path: Path, file: Calibration, provenance: Mapping[str, Any]) -> DataError | None:
    """Returns why fits of this model cannot stand beside the file's, if they cannot."""
    has_prompts = file.has_prompts(provenance.get("prompt_sha256")) and file.rotations == provenance.get("rotations")
    has_prompts = has_prompts and file.has_tokenizer(provenance.get("tokenizer_revision"))
    if not (has_prompts and file.has_weights(provenance.get("model_id", ""), provenance.get("weights_sha256"))):
        return DataError(f"{path} has another model's fits, which would be lost. Name another file.")
    precision = provenance.get("precision")
    # A file that does not say is from before int8.
    made_in = file.precision or ("floating point" if precision == "int8" else precision)
    if made_in != precision:
        return DataError(
            f"{path} has fits that were made in {made_in}, and these are made in {precision or 'an unknown type'}. "
            f"A file has one precision, so run the model in {made_in}, or name another file."
        )
    return None


def check_room(path: Path, earlier: Calibration, provenance: Mapping[str, Any], questions: Collection[str]) -> None:
    """Refuses early, before hours of work, what `add` is sure to refuse for fits of these questions."""
    if any(fit.question not in questions for fit in earlier.fits) and (error := _mismatch(path, earlier, provenance)):
        raise error


def add(
    path: Path,
    model: str,
    provenance: Mapping[str, Any],
    candidates: Sequence[Candidate],
    mode: int = 0o666,
    *,
    force: bool = False,
) -> list[str]:
    """Writes all of the new fits or none, and says what became of the file's earlier ones.

    `mode` has the permissions of what the fits were made from.
    """
    earlier = read_earlier(path)
    olds, mismatch = (earlier.fits, _mismatch(path, earlier, provenance)) if earlier else ([], None)
    successors = _successors(olds, candidates)
    kept = [old for old, new in zip(olds, successors, strict=True) if not new]
    if mismatch and kept:
        raise mismatch
    fields = {name: provenance.get(name) for name in MODEL_FIELDS}
    fields["tokenizer_revision"] = folder_tokenizer(provenance.get("tokenizer_revision"))
    fields |= {"format_version": Calibration.LATEST_VERSION, "model": model}
    file = Calibration.of(fields | {"fits": _merged(olds, successors, candidates)}, path)
    if len(text := file.text()) > MAX_BYTES:
        raise DataError(f"{path} would be over the limit of {MAX_BYTES // 2**20} MiB. Retire fits, or name another.")

    known = set() if mismatch else {old.id for old in olds}
    changed = [new for new in candidates if new.fit.id not in known]
    replaced = [(old, new) for old, new in zip(olds, successors, strict=True) if new and new in changed]
    findings = [(old, _finding(path, new, old, len(replaced), is_same_model=not mismatch)) for old, new in replaced]
    refusals = [f"The new fit does not replace {old.name}. {f.evidence}" for old, f in findings if not f.may_replace]
    refusals += [
        f"The new fit {new.fit.name} is not recommended, and would answer in place of {old.name}."
        for new in changed
        if new.objection and (old := next((old for old in kept if _wins_over(new.fit, old)), None))
    ]
    by_name = _taking_names(earlier, file, kept, changed)
    refusals += [
        f"The new wording of {old.question!r} would answer the clients that ask by name. {harm}"
        for old, new in by_name
        if (harm := harm_by_name(new, old))
    ]
    if refusals and not force:
        documents.write(aside := Path(f"{path}.refused"), [text], mode & documents.mode_from(path))
        raise DataError(
            f"{' '.join(refusals)} {path} is unchanged, and what it would have held is in {aside}. Add labelled rows "
            f"or correct wrong ones, or give {argument('force', True)} to save it all the same."
        )

    notes = [f"The file's earlier fit {old.name} is replaced. {found.evidence}" for old, found in findings]
    notes += _kept_notes(kept, candidates, file, path)
    notes += [f"A client that asks for {old.question!r} by name now gets {new.fit.id}." for old, new in by_name]
    if earlier and documents.mode_from(path) & ~mode:
        notes.append(f"{path} is now as private as the rows that were fitted. Check that your server can read it.")
    if earlier:
        notes.append(_keep_copy(path) if changed else f"{path} has these fits already.")
    documents.write(path, [text], mode)
    return notes


def retire(path: Path, ids: Collection[str]) -> list[str]:
    """Takes the fits with these ids out of the file, and says what its clients will notice."""
    file = Calibration.read(path)
    if unknown := set(ids) - {fit.id for fit in file.fits}:
        raise DataError(f"{path} has no fit with the id {min(unknown)[:80]!r}. sayso fits {path} lists the ids.")
    if not (kept := [fit for fit in file.fits if fit.id not in ids]):
        raise DataError(f"{path} would have no fit left, and needs one. Serve the model without the file instead.")
    rest = file.model_copy(update={"fits": kept})
    saved, retired = rest.saved_questions(), (fit for fit in file.fits if fit.id in ids)
    notes = [
        f"{fit.name} ({fit.id}) is retired. A request in its wording is refused, or gets no fit." for fit in retired
    ]
    for name, (newest, *_) in file.saved_questions().items():
        if newest.id in ids:
            outcome = f"gets {saved[name][0].id}" if name in saved else "is refused"
            notes.append(f"A client that asks for {name!r} by name now {outcome}.")
    notes.append(_keep_copy(path))
    documents.write(path, [rest.text()], 0o666)
    return notes


def _keep_copy(path: Path) -> str:
    """Copies the file to the next numbered name, and says so."""
    with documents.named(path):
        found = (re.fullmatch(rf"{re.escape(path.name)}\.old-(\d+)", each.name) for each in path.parent.iterdir())
        copy = Path(f"{path}.old-{max((int(match[1]) for match in found if match), default=0) + 1}")
        documents.write(copy, [path.read_bytes()], documents.mode_from(path))
    return f"The file as it was is kept as {copy}. To go back, copy that over {path}."


def _successors(olds: Sequence[Fit], candidates: Sequence[Candidate]) -> list[Candidate | None]:
    """Returns the new fit of each old one's question, if it has one. Of several, that of the same name wins."""
    by_wording: dict[str, list[Candidate]] = {}
    for new in candidates:
        for wording in wordings(new.fit):
            by_wording.setdefault(wording, []).append(new)

    def successor(old: Fit) -> Candidate | None:
        rivals = (new for wording in wordings(old) for new in by_wording.get(wording, ()))
        return min(rivals, key=lambda new: new.fit.question != old.question, default=None)

    return list(map(successor, olds))


def _taking_names(
    earlier: Calibration | None, file: Calibration, kept: Sequence[Fit], candidates: Sequence[Candidate]
) -> list[tuple[Fit, Candidate]]:
    """Returns each kept fit that was the newest of its name, with the new wording that now is."""
    by_id, saved = {new.fit.id: new for new in candidates}, file.saved_questions()
    before = earlier.saved_questions() if earlier else {}
    return [
        (old, by_id[saved[name][0].id])
        for name, (old, *_) in before.items()
        if old in kept and saved[name][0].id in by_id
    ]


def _wins_over(new: Fit, kept: Fit) -> bool:
    """A question's own fit wins over its type's, and a new wording takes the clients that ask by name."""
    if kept.question is None:
        return new.type == kept.type
    return kept.saved_name is not None and new.question == kept.question


def _finding(path: Path, new: Candidate, old: Fit, among: int, *, is_same_model: bool) -> Finding:
    if old.head and not new.fit.head:
        raise DataError(f"{path} has a learned fit for {old.question!r}, which would be lost. Use another file.")
    if new.objection:
        return Finding(False, f"It is not recommended, because {new.objection}.")
    if old.saved_name not in (None, new.fit.question):
        return Finding(False, f"It is named {new.fit.question!r}, so clients could no longer ask by the old name.")
    return judge(new, old, is_same_model=is_same_model, among=among)


def _merged(olds: Sequence[Fit], successors: Sequence[Candidate | None], candidates: Sequence[Candidate]) -> list[Fit]:
    """A new wording goes first. A replacement keeps its place, so retraining an earlier wording moves no client.

    Of one name's wordings that are saved together, the one with the most options is the newest, and then the commonest.
    """
    names = list(dict.fromkeys(new.fit.name for new in candidates if new not in successors))
    first = [new.fit for new in candidates if new.fit.name in names]
    first.sort(key=lambda fit: (names.index(fit.name), -len(fit.asked.options) if fit.asked else 0, -fit.rows))
    fits = {fit.id: fit for fit in first}
    for old, new in zip(olds, successors, strict=True):
        # The same fit keeps its date, so that the file keeps its hash.
        fit = new.fit if new and not (old.date and old.id == new.fit.id) else old
        fits.setdefault(fit.id, fit)
    return list(fits.values())


def _kept_notes(kept: Sequence[Fit], candidates: Sequence[Candidate], file: Calibration, path: Path) -> list[str]:
    names, notes = {new.fit.saved_name for new in candidates} - {None}, []
    newest = {fits[0].id for fits in file.saved_questions().values()}
    for fit in (fit for fit in kept if fit.question in names):
        if fit.id in newest:
            notes.append(f"A client that asks for {fit.question!r} by name still gets {fit.id}, of a newer wording.")
        else:
            notes.append(
                f"The file keeps {fit.name} for clients that send its other wording. To retire that, run: "
                f"sayso fits {path} --retire {fit.id}"
            )
    if others := ", ".join(dict.fromkeys(fit.name for fit in kept if fit.question not in names)):
        notes.append(f"The file keeps {others}. A question's own fit wins over its type's.")
    return notes
