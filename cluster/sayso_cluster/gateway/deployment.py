"""The gateway deployment: the HTTP API in front of every model's replicas."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from sayso.operation.settings import Settings
from sayso.operation.tracing import tracer_for
from sayso.server.app import create_app
from sayso.server.backend import Served
from sayso.server.catalog.catalog import Catalog
from sayso.server.catalog.failures import Absent
from sayso.server.keys import Key
from sayso_cluster import exporter, names, scaling
from sayso_cluster.copies import Copy
from sayso_cluster.following import follow
from sayso_cluster.gateway.rate_sharing import RateSharing
from sayso_cluster.gateway.replicas import Replicas


class Gateway:
    """A lone model's `engine` is in the gateways' own application. Each model of a catalog has one of its own."""

    replicas_class = Replicas

    def __init__(
        self,
        settings: Settings,
        engine: DeploymentHandle[Any] | None,
        keys: Sequence[Key] = (),
        absent: Sequence[str] = (),
    ) -> None:
        self._routes: Copy | Path | None = Path(settings.routes_file) if settings.routes_file else None
        if settings.head and settings.routes_file:
            self._routes = Copy(settings.head, Path(settings.routes_file))
        if settings.head and settings.api_keys_file:
            copy = Copy(settings.head, Path(settings.api_keys_file))
            settings = settings.model_copy(update={"api_keys_file": str(copy.path)})
        self._settings, self._keys, self._process = settings, keys, psutil.Process()
        models = {}
        for name in settings.models or [settings.name]:
            models[name] = Served(Absent(name), record := exporter.recorder(name))
            if name not in absent:
                # The model's application may be deployed after the gateways'.
                handle = engine or serve.get_deployment_handle(names.ENGINE, names.application(name), False)
                models[name] = Served(self.replicas_class(handle, settings.engine, record), record)
        self._record = exporter.recorder(settings.name)
        self._catalog = Catalog(models, settings, self._record)
        self._tracer = tracer_for(settings.traces_url, "sayso-gateway")

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = create_app(self._catalog, self._settings, self._record, fixed_keys=self._keys, tracer=self._tracer)
        self._rate_sharing = RateSharing(app.state.keys) if app.state.keys else None
        return app

    async def reconfigure(self, config: Mapping[str, Any]) -> None:
        """Ray calls this with the deployment's `user_config`, before the first request and after each change.

        With a routes file, the config's routes are only what the first gateways fall back on if they cannot read it.
        """
        reloader, routes, file = self._catalog.reloader, config.get("routes"), self._routes
        if file and routes is not None and not reloader.is_started:
            await reloader.apply(routes)
        await follow(reloader, file or routes or {}, has_fallback=bool(file) and routes is not None)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Reports the share of a core that this gateway has used since Ray last asked."""
        return {scaling.CORES: self._process.cpu_percent() / 100}

    async def drain(self) -> None:
        """Refuses new requests, and returns once those in flight are answered."""
        await self._catalog.drain()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
