"""The files that sentence-transformers saves beside a sentence encoder or a CrossEncoder."""

from sayso.core import documents
from sayso.errors import DataError
from sayso.runtime.checkpoint.source import Source

MODULES = "modules.json"


def read_modules(source: Source) -> list[tuple[str, str]]:
    """Returns each module's class and folder."""
    try:
        modules = documents.parse((source.folder / MODULES).read_bytes(), MODULES)
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (OSError, DataError, LookupError, TypeError, AttributeError):
        raise source.refuse(MODULES, "should be a JSON array of modules, each with a type and a path") from None


def default_prompt(source: Source) -> str:
    """Returns the text that stands before every state, such as "query: "."""
    config = source.optional_json("config_sentence_transformers.json")
    return str((config.get("prompts") or {}).get(config.get("default_prompt_name")) or "")
