"""Runs the benchmarks, and writes each one's figures into docs/benchmarks.md."""

import argparse
import time
from functools import partial
from pathlib import Path

from benchmarks import (
    batches,
    catalog,
    encoders,
    interfaces,
    language_model,
    learned_speed,
    learning,
    limits,
    merging,
    overhead,
    overload,
    page,
    peers,
    picking,
    routing,
    scale,
    sets,
    start,
    teaching,
    tuning,
)
from benchmarks.setup import Setup, log

PARTS = {
    "interfaces": interfaces.measure,
    "peers-hybrid": peers.hybrid,
    "peers-attention": peers.attention_only,
    "routing-real": routing.real,
    "routing-simulated": routing.simulated,
    "scale-real": scale.real,
    "scale-simulated": scale.simulated,
    "overhead": overhead.measure,
    "shadow": catalog.shadow,
    "batch-route": batches.route,
    "llama-cpp": language_model.speed,
    "merging-speed": merging.speed,
    "merging-error": merging.error,
    "overload": overload.measure,
    "limits": limits.measure,
    "start-check": start.measure,
    "learning-sets": sets.measure,
    "learned-speed": learned_speed.answering,
}
CLINC150_PARTS = {
    "encoders": encoders.speed,
    "nli-accuracy": encoders.nli_accuracy,
    "cascade": catalog.cascade,
    "learning-accuracy": learning.accuracy,
    "learning-gate": learning.gate,
    "learning-promise": learning.promise,
    "learning-fitting": learned_speed.fitting,
    "learning-few-labels": teaching.few_labels,
    "learning-teacher": teaching.cascade,
    "picking": picking.labels_needed,
    "tuning": tuning.measure,
}
PARTS |= CLINC150_PARTS


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs behind each median, in the parts that give no interval"
    )
    parser.add_argument("--hybrid-model", help="a Qwen3.5 chat model, in place of the random one")
    parser.add_argument("--attention-model", help="a Qwen3 chat model, in place of the random one")
    parser.add_argument(
        "--workloads", nargs="+", default=(), choices=peers.WORKLOADS, help="measure only these rows against the peers"
    )
    parser.add_argument("--peers", nargs="+", default=(), choices=peers.PEERS, help="start only these of vLLM's peers")
    parser.add_argument(
        "--clinc150", type=Path, metavar="DIR", help="the folder of the files that docs/benchmarks.md names"
    )
    parser.add_argument(
        "--rows", nargs="+", default=(), metavar="TEXT", help="time only such rows of interfaces and encoders"
    )
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="DIR", help="the folder that holds llama-cpp-python, built for this CPU"
    )
    parser.add_argument(
        "--setfit", type=Path, metavar="DIR", help="a folder named site-packages that holds setfit and datasets"
    )
    parser.add_argument("--hotels", type=Path, metavar="FILE", help="NLU++'s requests to a hotel, as JSON Lines")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    named = {"hybrid": args.hybrid_model, "attention": args.attention_model}
    setup = Setup(args.repeats, named, args.workloads, args.clinc150, peers=args.peers)
    parts = PARTS | {"interfaces": partial(interfaces.measure, chosen=args.rows)}
    parts["encoders"] = partial(encoders.speed, chosen=args.rows)
    parts["llama-cpp"] = partial(language_model.speed, package=args.llama_cpp)
    parts["tuning"] = partial(tuning.measure, package=args.setfit)
    parts["learning-sets"] = partial(sets.measure, path=args.hotels)
    needs = dict.fromkeys(CLINC150_PARTS, args.clinc150) | {"llama-cpp": args.llama_cpp, "learning-sets": args.hotels}
    needs["tuning"] = args.clinc150 and args.setfit
    for name in args.parts or [name for name in PARTS if needs.get(name, True)]:
        began = time.monotonic()
        figures = parts[name](setup)
        print(figures, flush=True)
        page.write(name, figures)
        log(f"{name} took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
