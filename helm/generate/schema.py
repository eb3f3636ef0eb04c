"""values.schema.json: the shape of values.yaml, with the settings' own limits."""

from pathlib import Path
from typing import Any

import yaml

from sayso.operation.settings import MAX_MODELS, NAME_PATTERN, ModelSettings, Settings
from sayso.server.catalog.routes import MAX_ROUTES

Schema = dict[str, Any]

# The rest have values of their own, or are Ray's or Kubernetes' to set.
_APART = ("model", "revision", "calibration", "engine_url", "engine_model")
SETTINGS = [
    *(name for name in ModelSettings.model_fields if name not in _APART),
    *("served_name", "aliases", "deadline_seconds", "image_hosts", "cors_origins", "playground", "log_requests"),
    *("features_route", "decision_log_states", "decision_log_gib", "traces_url"),
]
_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_STRINGS: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
_OBJECTS: Schema = {"type": "array", "items": {"type": "object"}}


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


_ROUTE = {
    "model": {"type": "string"},
    "shadow": {"type": "string"},
    "split": {"type": "object", "additionalProperties": {"type": "number", "minimum": 0, "maximum": 1e9}},
    "cascade": {"type": "array", "items": {"type": "string"}, "minItems": 2},
}
_ROUTES: Schema = {
    "type": "object",
    "maxProperties": MAX_ROUTES,
    "propertyNames": {"pattern": f"^{NAME_PATTERN}$"},
    "additionalProperties": _closed(_ROUTE) | {"type": ["object", "string"]},
}


def _objects_with(*keys: str) -> Schema:
    return {"type": "array", "items": {"type": "object", "required": list(keys)}}


def _special(chart: Path) -> dict[str, Schema]:
    """By a value's whole path, or by its last key."""
    settings = Settings.model_json_schema()["properties"]
    # The chart runs its own engines.
    settings["engine"]["enum"] = ["auto", "vllm", "transformers"]
    [group] = yaml.safe_load((chart / "alerts.yaml").read_text())["groups"]
    quantities = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}
    volume = {"type": "object", "maxProperties": 1, "additionalProperties": {"type": "object"}}
    variable = _closed({"name": {"type": "string"}, "value": {"type": "string"}, "valueFrom": {"type": "object"}})
    return {
        "settings": _closed({name: settings[name] for name in SETTINGS}),
        "replicas.min": {"type": "integer", "minimum": 0},
        "replicas.max": {"type": "integer", "minimum": 1, "maximum": 1000},
        "replicas.targetTokens": settings["target_tokens"],
        "replicas.scaleUpSeconds": settings["scale_up_seconds"],
        "replicas.scaleDownSeconds": settings["scale_down_seconds"],
        "gateway.count": {"type": "integer", "minimum": 1, "maximum": 1000},
        "gateway.maxCount": {"type": "integer", "minimum": 0, "maximum": 1000},
        "worker.replicasPerGpu": {"type": "integer", "minimum": 1, "maximum": 100},
        "worker.sharedMemory": {"type": "string", "pattern": r"^[0-9.]+([kMGT]|[KMGT]i)$"},
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "image.pullSecrets": {"type": "array", "items": {"type": "string"}},
        "upgradeStrategy": {"enum": ["NewCluster", "Recreate"]},
        "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
        "service.port": settings["port"],
        # --set passes a fraction as a string.
        "monitoring.slowSeconds": {"type": ["number", "string"], "exclusiveMinimum": 0, "pattern": r"^\d+(\.\d+)?$"},
        "monitoring.disabledAlerts": {
            "type": "array",
            "items": {"enum": [rule["alert"] for rule in group["rules"] if "alert" in rule]},
        },
        "env": {"type": "array", "items": variable | {"required": ["name"]}},
        "resources": _closed({"requests": quantities, "limits": quantities}),
        **dict.fromkeys(("volumes.cache", "volumes.models", "volumes.decisionLog"), volume),
        **{key: {"type": "object"} for key in ("affinity", "podSecurityContext")},
        **dict.fromkeys(("tolerations", "clients", "operator", "prometheus"), _OBJECTS),
        "envFrom": _OBJECTS,
        "topologySpreadConstraints": _objects_with("maxSkew", "topologyKey", "whenUnsatisfiable"),
        "extraVolumeMounts": _objects_with("name", "mountPath"),
        **dict.fromkeys(("initContainers", "extraVolumes"), _objects_with("name")),
        **dict.fromkeys(("labels", "annotations", "podLabels", "podAnnotations", "nodeSelector"), _STRINGS),
    }


def _models(shared: Schema) -> Schema:
    """A model may override any part of the shared `replicas` and `worker`."""
    own = {name: {"type": "string"} for name in ("model", "revision", "calibration")}
    own |= {name: each for name, each in shared["settings"]["properties"].items() if name in ModelSettings.model_fields}
    own |= {name: _closed(shared[name]["properties"]) for name in ("replicas", "worker")}
    return {
        "type": "object",
        "maxProperties": MAX_MODELS,
        # The name is part of its pods' names.
        "propertyNames": {"pattern": "^[a-z]([-a-z0-9]{0,22}[a-z0-9])?$"},
        "additionalProperties": _closed(own) | {"required": ["model"]},
    }


def build(chart: Path) -> Schema:
    special = _special(chart)

    def describe(path: tuple[str, ...], value: object) -> Schema:
        if path in (("models",), ("routes",)):
            # `build` fills these in.
            return {}
        if path and (found := special.get(".".join(path)) or special.get(path[-1])):
            return found
        if not isinstance(value, dict):
            return {"type": _TYPES[type(value)]}
        # Helm deletes a key that is set to null, and the templates count on these.
        required = [key for key, item in value.items() if item or not isinstance(item, dict | list)]
        required += ["settings"] if not path else []
        return _closed({key: describe((*path, key), item) for key, item in value.items()}) | {"required": required}

    root = describe((), yaml.safe_load((chart / "values.yaml").read_text()))
    root["properties"] |= {"models": _models(root["properties"]), "routes": _ROUTES}
    # A chart that is another's dependency gets these. A default for `enabled` would override the parent's `tags`.
    root["properties"] |= {"global": {"type": "object"}, "enabled": {"type": "boolean"}}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root}
