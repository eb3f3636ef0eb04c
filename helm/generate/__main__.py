import json
import re
from pathlib import Path

from helm.generate import dashboards, schema
from sayso.operation import metrics

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "sayso"
MANUAL = ROOT / "docs" / "operations.md"


def _metrics_table() -> str:
    rows = [
        f"| `{metric.name}` | {metric.kind} | {', '.join(f'`{label}`' for label in metric.labels)} | {metric.help} |"
        for metric in metrics.TABLE
    ]
    return "\n".join(["| metric | kind | labels | meaning |", "|---|---|---|---|", *rows])


def files() -> dict[Path, str]:
    documents = {CHART / "dashboards" / f"{name}.json": board for name, board in dashboards.build().items()}
    documents[CHART / "values.schema.json"] = schema.build(CHART)
    section = re.compile(r"(?<=<!-- metrics -->\n).*?(?=<!-- end -->)", re.DOTALL)
    return {
        **{path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()},
        MANUAL: section.sub(lambda _: _metrics_table() + "\n", MANUAL.read_text()),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
