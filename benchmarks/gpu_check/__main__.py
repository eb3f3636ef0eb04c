"""Checks Sayso's answers and its speed on this machine's GPU, with models that it builds from random weights."""

import argparse
import importlib
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
# By part, the modules that it needs beside Sayso's own dependencies.
NEEDS = {
    "exact": ("pytest", "vllm", "peft", "decider", "ollajev", "clef_finetune", "laya"),
    "speed": ("pytest", "vllm"),
    "encoders": ("pytest", "laya", "sentence_transformers"),
}
_INSTALLED_APART = [str(ROOT / ".cache" / name) for name in ("oracles", "scikit-learn")]
_SET_UP = "Run `make gpu-check-setup` while the machine has a network."


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(NEEDS)}; by default all")
    add("--only", nargs="+", default=(), metavar="MODEL", help="run only these models, by their names in the results")
    add("--tokenizer", type=Path, metavar="DIR", help="a chat model's tokenizer; by default SmolLM2's, if it is cached")
    add("--output", type=Path, default=ROOT / ".cache/gpu-check", metavar="DIR", help="where the results go")
    add("--engine-args", type=json.loads, default={}, metavar="JSON", help="for every vLLM, Sayso's and its peers'")
    add("--shapes", choices=("real", "small"), help="by default real with a GPU, and small without one")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(NEEDS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}; there are {', '.join(NEEDS)}")
    if not isinstance(args.engine_args, dict):
        parser.error("--engine-args should be a JSON object")
    args.parts = args.parts or list(NEEDS)
    needed = {name for part in args.parts for name in ("sayso", *NEEDS[part])}
    with mock.patch.object(sys, "path", [*sys.path, *_INSTALLED_APART]):
        if missing := sorted(name for name in needed if not importlib.util.find_spec(name)):
            parser.error(f"{sys.executable} cannot import {', '.join(missing)}. {_SET_UP}")
    return args


def _tokenizer(given: Path | None) -> Path:
    from huggingface_hub import try_to_load_from_cache

    from tests.releases import SMOL

    cached = try_to_load_from_cache(SMOL, "tokenizer.json")
    if not (folder := given or (isinstance(cached, str) and Path(cached).parent)):
        sys.exit(f"Name a tokenizer's folder with --tokenizer, or fetch SmolLM2's. {_SET_UP}")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            sys.exit(f"The tokenizer's folder, {folder}, has no {name}.")
    return folder


def main() -> None:
    args = _arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from benchmarks.gpu_check.check import Check, Results, run_apart
    from benchmarks.gpu_check.models import use_tokenizer
    from benchmarks.setup import Setup

    parts = {name: importlib.import_module(f"{__package__}.{name}") for name in args.parts}
    known = dict.fromkeys(model for part in parts.values() for model in part.MODELS)
    if unknown := set(args.only) - set(known):
        sys.exit(f"These parts have no model named {', '.join(sorted(unknown))}; they have {', '.join(known)}.")
    setup, tokenizer, failed = Setup(repeats=1, named={}), _tokenizer(args.tokenizer), []
    is_real = args.shapes == "real" if args.shapes else bool(setup.gpus)
    for name, part in parts.items():
        if not (models := [model for model in part.MODELS if model in (args.only or known)]):
            continue
        with tempfile.TemporaryDirectory(prefix="sayso-gpu-check-") as work:
            check = Check(setup, is_real, Path(work), args.engine_args, Results(args.output / f"{name}.md"))
            run_apart(use_tokenizer, check, tokenizer)
            check.results.begin(check.caption(), part.HEADINGS)
            part.run(check, models)
        failed += [name] if check.results.has_failures() else []
    print(f"The results are in {args.output}.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
