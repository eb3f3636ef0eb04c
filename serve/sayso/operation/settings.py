"""Every setting, defined once: flags, variables, the config file and Ray's arguments derive from here."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic_settings
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import NoDecode

from sayso.errors import SettingsError, one_line
from sayso.operation import config_file

ENV_PREFIX = "SAYSO_"
# How long requests in flight have when a server stops.
DRAIN_SECONDS = 60
# How long a client has to send a request's headers.
HEADER_SECONDS = 60
NO_MODEL = (
    "No model was given. Name a hub model or a folder: Mapika/decider-0.8b runs on a laptop, and "
    "theunnecessarythings/JADE on an 80 GB GPU."
)
# Such a list may be written as one string with commas. Its flag is given once for each item.
REPEATED = "repeated"
Repeated = Annotated[
    list[str],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
    NoDecode,
    REPEATED,
]
_LOCAL_ONLY = (
    "device",
    "dtype",
    "merge_adapter",
    "cache_gib",
    "tensor_parallel",
    "engine_args",
    "image_args",
    "gpus_per_replica",
)
_CLUSTER_ONLY = ("gateways", "max_gateways", "haproxy", "ray_address", "head", "gpus_per_replica", "cpus_per_replica")
_SIZES = ("replicas", "target_tokens", "scale_up_seconds", "scale_down_seconds", "gpus_per_replica", "cpus_per_replica")
# In a catalog, these stand only under a model. Its other settings may also stand beside `models`, as a default.
_OF_ONE_MODEL = ("model", "revision", "base_model", "calibration", "engine_url", "engine_model")
_NO_NAME = "none"
MAX_MODELS = 64
MAX_IMAGES = 255
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NAME_RULE = (
    "a name is text of up to 64 letters, digits, dots, dashes and underscores, and starts with a letter or digit"
)


def is_bucket(model: str) -> bool:
    return model.startswith("s3://")


class ModelSettings(BaseModel):
    """What one replica, or a `Decider`, loads and how it runs it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = Field(min_length=1, description="A hub name, a folder, or s3://BUCKET/PREFIX.")
    revision: str | None = Field(None, description="A hub model's branch, tag or commit, or a bucket's revision.")
    base_model: str | None = Field(None, description="A folder or an s3:// URL that holds an adapter's base model.")
    engine: Literal["auto", "vllm", "transformers", "vllm-http", "llama-server"] = Field(
        "auto", description="auto is vllm when it is installed and sees a GPU, else transformers."
    )
    engine_url: Repeated = Field([], description="A server of the vllm-http or llama-server engine; may be repeated.")
    engine_model: str | None = Field(
        None, min_length=1, description="That server's name for the model or adapter, if it has several."
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        "auto", description="Where the transformers engine runs. vLLM runs where its build does."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = Field(
        "auto", description="auto is that of the fits, or else the fastest that suits the model. int8 is for encoders."
    )
    merge_adapter: bool | None = Field(
        None, description="Add an adapter to its base model's weights at load. Default: wherever that is possible."
    )
    context_limit: int | None = Field(
        None, ge=2, description="The longest prompt in tokens. Default: the model's, up to 32,768."
    )
    cache_gib: float | None = Field(
        None,
        gt=0,
        description="A replica's memory for states. Default: 2, or for vLLM on a GPU what is left.",
    )
    repeat_cache_mib: float = Field(
        64, ge=0, description="A replica's memory for the answers to exact repeats. 0 turns it off."
    )
    allow_untrained_types: bool = Field(
        True, description="Answer question types that a trained checkpoint was not trained on."
    )
    calibration: str | None = Field(
        None, min_length=1, description="A file from sayso calibrate or sayso learn: its path, s3:// URL or text."
    )
    rotations: int = Field(
        1, ge=1, le=255, description="For a chat model: average each choice over so many rotations of its options."
    )
    prompt_layout: Literal["state-first", "question-first"] = Field(
        "state-first",
        description="For a chat model: question-first caches the question in place of the state, and changes answers.",
    )
    max_images: int = Field(
        16, ge=0, le=MAX_IMAGES, description="The most images in a request. 0 leaves a vision model's encoder unloaded."
    )
    image_args: dict[str, Any] = Field({}, description="Arguments for the model's image processor, as a JSON object.")
    tensor_parallel: int = Field(1, ge=1, description="The number of GPUs that one vLLM replica spans.")
    engine_args: dict[str, Any] = Field({}, description="More of vLLM's engine arguments, as a JSON object.")

    @property
    def is_remote(self) -> bool:
        return self.engine in ("vllm-http", "llama-server")

    @property
    def name(self) -> str:
        """The model's name in answers. A folder or a prefix goes by its last part, so clients see no path."""
        if is_bucket(self.model):
            return Path(self.model).name
        folder = Path(self.model).expanduser()
        return folder.absolute().name if folder.is_dir() else self.model

    @field_validator("engine_url")
    @classmethod
    def _servers(cls, urls: list[str]) -> list[str]:
        urls = [(url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") for url in urls]
        for parts in map(urlsplit, urls):
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
                raise PydanticCustomError("url", "should be like http://HOST:PORT, with no user or password")
        if len(set(urls)) < len(urls):
            raise PydanticCustomError("url", "names one server twice")
        return urls

    def _changed(self, names: tuple[str, ...]) -> str | None:
        """Returns the first of these settings that is neither its default nor 0."""
        fields = type(self).model_fields
        return next(
            (name for name in names if name in fields and getattr(self, name) not in (fields[name].default, 0)), None
        )

    def _check_together(self) -> None:
        if self.is_remote and not self.engine_url:
            raise SettingsError(f"The {self.engine} engine needs engine_url, such as http://127.0.0.1:8080.")
        if self.is_remote and (name := self._changed(_LOCAL_ONLY)):
            raise SettingsError(f"Setting {name} is for an engine that Sayso runs. A server keeps its own.")
        if not self.is_remote and (name := self._changed(("engine_url", "engine_model"))):
            raise SettingsError(f"Setting {name} needs the engine vllm-http or llama-server.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates `values`, or says in one line what is wrong with them."""
        if not (values.get("model") or values.get("models")) and values.keys() <= cls.model_fields.keys():
            raise SettingsError(NO_MODEL)
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            raise SettingsError("; ".join(map(cls._explain, error.errors())) + ".") from None
        settings._check_together()
        return settings

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            return f"Setting {name}: {problem['msg']}"
        close = difflib.get_close_matches(name, cls.model_fields, n=1)
        return f"Unknown setting {name}" + (f" (did you mean {close[0]}?)" if close else "")

    @classmethod
    def gather(cls, flags: Mapping[str, Any], config: Path | None = None) -> Self:
        """Flags win over `SAYSO_*` variables, and those over the config file."""
        return cls.parse({**(_read_config(config) if config else {}), **cls._read_environment(), **flags})

    @classmethod
    def _read_environment(cls) -> dict[str, Any]:
        class Environment(cls, pydantic_settings.BaseSettings):  # type: ignore[valid-type,misc]
            model_config = pydantic_settings.SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True)

        known = [ENV_PREFIX + name.upper() for name in Settings.model_fields]
        # The keys are not a setting, so that they never appear in a command line, a config or Ray's records.
        known.append(f"{ENV_PREFIX}API_KEYS")
        for name in os.environ.keys() - known:
            # Only near misses are refused, because other programs set such variables too.
            if name.startswith(ENV_PREFIX) and (close := difflib.get_close_matches(name, known, 1, cutoff=0.9)):
                raise SettingsError(f"Unknown variable {name} (did you mean {close[0]}?).")
        try:
            values: dict[str, Any] = pydantic_settings.EnvSettingsSource(Environment)()
        except pydantic_settings.SettingsError as error:
            raise SettingsError(f"A {ENV_PREFIX}* variable is not valid JSON: {one_line(error)}.") from None
        # Kubernetes sets this in every pod beside a Service named sayso.
        if str(values.get("port")).startswith("tcp://"):
            del values["port"]
        return values


class DeciderSettings(ModelSettings):
    deadline_seconds: float | None = Field(None, gt=0)


class Settings(ModelSettings):
    """The settings of a server."""

    model: str = Field("", description="A hub name, a folder, or s3://BUCKET/PREFIX.")
    models: dict[str, dict[str, Any]] = Field(
        {}, max_length=MAX_MODELS, description="In place of one model: by name, each model and its own settings."
    )
    default_model: str | None = Field(
        None, min_length=1, description="The model or route for a request that names none. Default: the first model."
    )
    routes_file: str | None = Field(
        None, min_length=1, description="A file of splits, shadows and cascades over the models. It may change."
    )
    served_name: str | None = Field(None, min_length=1, description="The name in answers. Default: the model's.")
    aliases: list[str] = Field(
        ["jev-latest", "jev", "jev-*", "jev:*", "*typesafe*jev*", "gpt-6-luna*", "pplx-decider*"],
        description="Other names that requests may use, as a JSON array of globs. A gateway's prefix/ may precede one.",
    )
    replicas: int | str | None = Field(
        None, description="A number, or MIN:MAX to autoscale. Default: one for each GPU, or one without a GPU."
    )
    target_tokens: int = Field(
        4096, ge=1, description="Autoscaling adds replicas above this many uncached tokens in flight on each."
    )
    scale_up_seconds: float = Field(15, ge=0, description="How long the load must call for more replicas.")
    scale_down_seconds: float = Field(600, ge=0, description="How long the load must call for fewer replicas.")
    gpus_per_replica: float | None = Field(
        None, ge=0, description="Below 1, replicas share a GPU. Default: tensor_parallel, or 0 on a CPU."
    )
    cpus_per_replica: int | None = Field(
        None, ge=1, description="Default: 1 beside a GPU, else an equal share of the cores."
    )
    gateways: int = Field(1, ge=1, description="The number of processes that read and answer HTTP requests.")
    max_gateways: int | None = Field(
        None, ge=1, description="Add gateways under load, up to this many. Default: one for every four cores."
    )
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    api_keys_file: str | None = Field(
        None, min_length=1, description="A file of bearer keys, one on each line. SAYSO_API_KEYS may hold more."
    )
    allow_no_key: bool = Field(False, description="Listen beyond loopback without any key.")
    deadline_seconds: float | None = Field(
        None, ge=1, description="The longest that a request may take. Default: 20 in a cluster on GPUs, else 300."
    )
    image_hosts: Repeated = Field([], description="A HOST or HOST:PORT whose image URLs are fetched; may be repeated.")
    cors_origins: Repeated = Field(
        [], description="An origin whose pages may call the API, such as https://app.example.com; may be repeated."
    )
    features_route: bool = Field(False, description="Serve /v1/features, which sayso learn --url reads. It needs keys.")
    playground: bool = Field(True, description="Serve the playground page at /.")
    log_requests: bool = Field(True, description="Log a line of JSON for each request, and not only for a 5xx.")
    decision_log: str | None = Field(
        None, min_length=1, description="A folder in which each decision, and the feedback on it, is recorded."
    )
    decision_log_states: bool = Field(False, description="Record the states and the questions' text there too.")
    decision_log_gib: float = Field(10, ge=0.001, description="Above this size, the log's oldest files are deleted.")
    traces_url: str | None = Field(
        None, description="Send OpenTelemetry traces to this OTLP/HTTP collector, such as http://HOST:4318."
    )
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="The port of the metrics, for Prometheus. Default: any free one."
    )
    cluster: bool = Field(True, description="Run on Ray. Without, one process serves one replica.")
    haproxy: bool | None = Field(
        None, description="Start Ray in its HAProxy mode, which has less overhead. Default: wherever it can run."
    )
    ray_address: str | None = Field(None, description="Join the Ray cluster at HOST:PORT; do not start one.")
    head: str | None = Field(
        None, min_length=1, description="Let other hosts join at HOST or HOST:PORT, which is this machine's address."
    )
    head_replicas: bool = Field(True, description="Run replicas on the head too, and not only on the hosts that join.")

    @field_validator("replicas", mode="before")
    @classmethod
    def _count_or_range(cls, value: object) -> int | str | None:
        if value is None:
            return None
        match = re.fullmatch(r"(?:([0-9]{1,9})?(:))?([0-9]{1,9})", str(value))
        if not match or int(match[3]) < 1:
            raise PydanticCustomError("replicas", "should be a number from 1, or MIN:MAX such as 1:4")
        least, most = int(match[1] or 1), int(match[3])
        if least > most:
            raise PydanticCustomError("replicas", "the minimum is above the maximum")
        return f"{least}:{most}" if match[2] else most

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().removesuffix("/") for origin in origins]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin) for origin in origins):
            raise PydanticCustomError("origin", "should be like https://HOST or http://HOST:PORT, with no path, or *")
        return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins]

    @field_validator("traces_url")
    @classmethod
    def _collector(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise PydanticCustomError("url", "should be like http://HOST:4318, with no user or password")
        return url if parts.path.strip("/") else f"{url.rstrip('/')}/v1/traces"

    @property
    def catalog(self) -> dict[str, "Settings"]:
        """By name, each model's whole settings, as if it were served alone."""
        if not self.models:
            return {self.name: self}
        shared = self.model_dump(exclude={"models", "default_model", "routes_file"}, exclude_defaults=True)
        return {name: _entry(name, own, shared) for name, own in self.models.items()}

    def _check_catalog(self) -> None:
        if name := self._changed((*_OF_ONE_MODEL, "served_name")):
            raise SettingsError(f"Setting {name} cannot stand beside models, because each model has its own.")
        if _NO_NAME in self.catalog:
            raise SettingsError(f"A model cannot be named {_NO_NAME}, because in the metrics that means no model.")

    def _check_one_model(self) -> None:
        super()._check_together()
        if name := self._changed(("default_model", "routes_file")):
            raise SettingsError(f"Setting {name} needs models, a catalog in place of the one model.")
        if self.is_remote and self.replicas not in (None, len(self.engine_url)):
            raise SettingsError("Setting replicas cannot go with engine_url: each server is one replica.")

    def _check_together(self) -> None:
        if not self.decision_log and (name := self._changed(("decision_log_states", "decision_log_gib"))):
            raise SettingsError(f"Setting {name} needs decision_log, the log's folder.")
        if self.decision_log and "://" in self.decision_log:
            raise SettingsError("Setting decision_log should be a folder, and not a URL.")
        if self.max_gateways and self.max_gateways < self.gateways:
            raise SettingsError(
                f"Setting max_gateways is {self.max_gateways}, which is below gateways, {self.gateways}."
            )
        if not self.cluster:
            several = "replicas" if self.replica_bounds != (1, 1) else "engine_url" if self.engine_url[1:] else None
            if several:
                raise SettingsError(f"Setting {several} asks for several replicas, and only a cluster has those.")
            if name := self._changed(_CLUSTER_ONLY):
                raise SettingsError(f"Setting {name} is for a cluster, and cluster is off.")
        if self.models:
            self._check_catalog()
        else:
            self._check_one_model()

    @property
    def replica_bounds(self) -> tuple[int, int]:
        least, _, most = str(self.replicas or 1).partition(":")
        return int(least), int(most or least)

    @property
    def deadline(self) -> float:
        return self.deadline_seconds or (20 if self.gpus_per_replica else 300)

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def name(self) -> str:
        """For a catalog, it labels the metrics that belong to none of its models."""
        return _NO_NAME if self.models else self.served_name or super().name


def _entry(name: str, own: Mapping[str, Any], shared: Mapping[str, Any]) -> Settings:
    try:
        if not re.fullmatch(NAME_PATTERN, name):
            raise SettingsError(f"{NAME_RULE}.")
        if misplaced := own.keys() & Settings.model_fields.keys() - {*ModelSettings.model_fields, *_SIZES}:
            raise SettingsError(f"Setting {min(misplaced)} is the whole server's, and not one model's.")
        return Settings.parse({**shared, **own, "served_name": name})
    except SettingsError as error:
        raise SettingsError(f"Model {name!r:.80}: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    if not isinstance(values := config_file.read(path, "config file"), dict | None):
        raise SettingsError(f"The config file {path} should be a YAML or JSON map of settings.")
    return {str(key): value for key, value in (values or {}).items()}
