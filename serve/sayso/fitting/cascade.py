"""Writes the catalog that serves a small model in front of its teacher."""

from pathlib import Path
from typing import Any

import yaml

from sayso.core import documents
from sayso.data.jobs import PinnedDecider
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.source import followed_file
from sayso.runtime.decider import Decider

# A model's settings in a catalog.
Entry = dict[str, Any]


def entry(model: PinnedDecider) -> Entry | None:
    """Returns None for a route, or a server that is not Sayso. Paths are whole, so that any folder can serve them."""
    if not (provenance := model.identity.provenance):
        return None
    if isinstance(model.decider, Decider):
        found = model.decider.settings.model_dump(include=set(ModelSettings.model_fields), exclude_defaults=True)
        found["model"] = str(folder.absolute()) if (folder := Path(found["model"])).is_dir() else found["model"]
        if path := followed_file(found.get("calibration")):
            found["calibration"] = str(path)
    else:
        # A server gives only the name that it serves the model by.
        found = {name: provenance[name] for name in ("model", "rotations", "prompt_layout")}
        found |= {"calibration": "PATH-OF-ITS-FITS"} if model.identity.has_fits else {}
    # Fits are for one revision of the weights.
    found |= {"revision": provenance["revision"]} if provenance["revision"] else {}
    return found | ({"gpus_per_replica": 0} if provenance["format"] == "sentence-encoder" else {})


def write(fits: Path, small: Entry | None, teacher: Entry | None, mode: int) -> str:
    """Writes the catalog and its routes beside the file of fits, and returns a note for the user."""
    if not (small and teacher):
        return "No catalog can hold this teacher, which is not one model of Sayso's. Ask it where x_act is not true."
    catalog, routes = (fits.absolute().with_suffix(f".{name}.yaml") for name in ("catalog", "routes"))
    # The file of fits sets the precision.
    small = {name: value for name, value in small.items() if name != "dtype"} | {"calibration": str(fits.absolute())}
    files = {
        routes: {"cascade": {"cascade": ["small", "teacher"]}},
        catalog: {
            "models": {"small": small, "teacher": teacher},
            "routes_file": str(routes),
            "default_model": "cascade",
        },
    }
    edited = []
    for path, content in files.items():
        text = yaml.safe_dump(content, sort_keys=False).encode()
        with documents.named(path):
            if not path.exists():
                documents.write(path, [text], mode)
            elif path.read_bytes() != text:
                edited.append(f"{path} is kept, though it differs. Delete it to have it written anew.")
    return " ".join([*edited, f"Serve the cascade with: sayso serve --config {catalog}"])
