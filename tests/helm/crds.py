"""The definitions of the custom kinds that the chart makes. SAYSO_TEST_CRD_DIR names a folder of their real ones."""

import os
from pathlib import Path

import yaml

MONITORING = [("monitoring.coreos.com", "PodMonitor"), ("monitoring.coreos.com", "PrometheusRule")]
KINDS = [("ray.io", "RayService"), *MONITORING]


def real_definition(group, kind):
    file = Path(os.environ.get("SAYSO_TEST_CRD_DIR") or os.devnull, f"{group}_{kind.lower()}s.yaml")
    return yaml.load(file.read_bytes(), yaml.CSafeLoader) if file.is_file() else None


def definition(group, kind):
    """Where the real one is not at hand, this is one that checks nothing."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return real_definition(group, kind) or {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
