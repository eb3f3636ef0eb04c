"""The panels as Grafana dashboards, through its Foundation SDK."""

import json
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as options

from helm.generate.panels import CACHE, OVERVIEW, QUALITY, Panel

_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")


def _panel(panel: Panel, number: int) -> Any:
    built: Any
    if panel.is_stat:
        built = stat.Panel().span(6).height(4).color_mode(kinds.BigValueColorMode.NONE)
        built.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    else:
        built = timeseries.Panel().span(12).height(8).min(0).fill_opacity(10)
        built.legend(common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST))
        built.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    # Ray reports every 10 s, so a shorter step shows only noise.
    built.id(number).title(panel.title).description(panel.description).unit(panel.unit).interval("30s")
    for letter, (legend, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend).range())
    return built.datasource(_SOURCE)


def _variable(name: str, among: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({among}, {name})")
        .refresh(options.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        # This also matches no label at all, and outside Kubernetes there is no namespace.
        .all_value(".*")
        .current(options.VariableOption(selected=True, text="All", value="$__all"))
    )


def _dashboard(name: str, title: str, description: str, panels: Sequence[Panel]) -> Any:
    board = (
        dashboard.Dashboard(f"Sayso: {title}")
        .uid(f"sayso-{name}")
        .description(description)
        .tags(["sayso"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(options.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("Sayso")
            .type(options.DashboardLinkType.DASHBOARDS)
            .tags(["sayso"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_variable("namespace", "sayso_model_info"))
        .with_variable(_variable("model", 'sayso_model_info{namespace=~"$namespace"}'))
    )
    for number, panel in enumerate(panels, 1):
        board.with_panel(_panel(panel, number))
    return json.loads(JSONEncoder(sort_keys=True).encode(board.build()))


def build() -> dict[str, Any]:
    return {
        "overview": _dashboard("overview", "Overview", "Traffic, errors, latency and replicas.", OVERVIEW),
        "cache": _dashboard("cache", "Cache and routing", "How much work is saved, and where the rest goes.", CACHE),
        "quality": _dashboard("quality", "Decision quality", "What each model and each fit decides.", QUALITY),
    }
