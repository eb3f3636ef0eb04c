"""Reads the YAML or JSON files that an operator writes."""

from collections import Counter
from pathlib import Path
from typing import Any

from sayso.errors import SettingsError, one_line


def read(path: Path, what: str) -> Any:
    """Refuses a map that has one key twice, of which YAML would keep only the last."""
    import yaml

    repeated: list[str] = []

    class Loader(yaml.SafeLoader):
        def read_int(self, node: yaml.ScalarNode) -> int | str:
            """YAML 1.1 would read the range 1:4 as 64, a number in base 60."""
            return str(node.value) if ":" in node.value else int(self.construct_yaml_int(node))

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            repeated.extend(key for key, count in Counter(str(key.value) for key, _ in node.value).items() if count > 1)
            return node

    Loader.add_constructor("tag:yaml.org,2002:int", Loader.read_int)
    try:
        values = yaml.load(path.read_bytes(), Loader)
    except Exception as error:
        # Besides its own errors, PyYAML lets out whatever converting a value has raised.
        raise SettingsError(f"Cannot read the {what} {path}: {one_line(error)}") from None
    if repeated:
        raise SettingsError(f"The {what} {path} has the key {repeated[0]} twice in one map.")
    return values
