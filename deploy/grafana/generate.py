"""Write the JSON files in dashboards/: python deploy/grafana/generate.py

Queries use only the workers' metrics, so the dashboards work without the recording rules.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from string import ascii_uppercase

import yaml
from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, text, timeseries
from grafana_foundation_sdk.builders import common as common_builders
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as dashboard_models

OUTPUT_DIRECTORY = Path(__file__).parent / "dashboards"
ALERT_RULES_FILE = Path(__file__).parents[1] / "prometheus/alerts.yml"
RUNBOOK_FILE = Path(__file__).parents[2] / "docs/runbook.md"
DATA_SOURCE = common.DataSourceRef(type_val="prometheus", uid="$datasource")
DEVICE_MATCHER = 'device="$device"'
# Grafana escapes a multi-valued variable as a regular expression, also in a repeated panel.
CHANNEL_MATCHER = 'channel=~"$channel"'
LEAD_MATCHER = 'lead="$lead"'
GROUP_MATCHER = 'group=~"$group"'
LABEL_MATCHER = '$label=~"$value"'
#: The metrics that describe a worker, and so have no `group`.
WORKER_METRICS = (
    "ready", "lag_records", "latency_seconds_bucket", "readings_total",
    "aborted_transactions_total", "trainer_failures_total",
)  # fmt: skip

#: PromQL expressions by legend.
Queries = dict[str, str]
Panel = stat.Panel | timeseries.Panel | bargauge.Panel


def format_selector(metric: str, *matchers: str) -> str:
    group_matchers = [] if metric in WORKER_METRICS else [GROUP_MATCHER]
    selector = ", ".join(['pipeline="$pipeline"', *group_matchers, *matchers])
    return f"sensorcast_{metric}{{{selector}}}"


def format_sum(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})"


def format_total(metric: str, by: str = "") -> str:
    return format_sum(format_selector(metric), by)


def format_rate(metric: str, by: str = "") -> str:
    return format_sum(f"rate({format_selector(metric)}[$__rate_interval])", by)


def format_error_ratio(numerator: str, denominator: str, by: str, *matchers: str) -> str:
    """Sum over workers before dividing, which weights each worker by its number of targets."""
    numerator_sum, denominator_sum = (
        format_sum(f"rate({format_selector(f'forecast_{name}_total', *matchers)}[$window])", by)
        for name in (numerator, denominator)
    )
    return f"{numerator_sum} / ({denominator_sum} > 0)"


def format_skill(by: str = "", *matchers: str) -> str:
    return "1 - " + format_error_ratio("scaled_error", "naive_scaled_error", by, *matchers)


def format_coverage(by: str = "") -> str:
    return format_error_ratio("covered_targets", "banded_targets", by)


def build_targets(queries: Queries, instant: bool = False) -> list[prometheus.Dataquery]:
    targets = [
        prometheus.Dataquery().ref_id(letter).legend_format(legend).expr(expression)
        for letter, (legend, expression) in zip(ascii_uppercase, queries.items(), strict=False)
    ]
    return [target.instant() if instant else target.range() for target in targets]


def build_thresholds(alarm_value: float | None) -> dashboard.ThresholdsConfig:
    """Return green below `alarm_value` and red from it, or blue throughout if it is None."""
    base_color = "blue" if alarm_value is None else "green"
    steps = [dashboard_models.Threshold(value=None, color=base_color)]
    if alarm_value is not None:
        steps.append(dashboard_models.Threshold(value=alarm_value, color="red"))
    return dashboard.ThresholdsConfig().mode(dashboard_models.ThresholdsMode.ABSOLUTE).steps(steps)


def build_last_value_reducer() -> common_builders.ReduceDataOptions:
    return common_builders.ReduceDataOptions().calcs(["lastNotNull"])


def build_stat_panel(
    title: str, query: str, unit: str = "short", alarm_value: float | None = None, legend: str = ""
) -> stat.Panel:
    panel = stat.Panel().title(title).targets(build_targets({legend: query}, instant=True))
    panel.text_mode(common.BigValueTextMode.NAME if legend else common.BigValueTextMode.VALUE)
    panel.thresholds(build_thresholds(alarm_value)).reduce_options(build_last_value_reducer())
    return panel.unit(unit).span(6).height(4)


def build_device_bar_panel(
    title: str, legend: str, query: str, alarm_value: float | None = 1
) -> bargauge.Panel:
    """Return a panel with one bar per series, each linked to the dashboard of its device."""
    url = "/d/sensorcast-device?${pipeline:queryparam}&${group:queryparam}&${datasource:queryparam}"
    url += "&var-device=${__field.labels.device:percentencode}"
    panel = bargauge.Panel().title(title).targets(build_targets({legend: query}, instant=True))
    panel.data_links([dashboard.DashboardLink("Show this device").url(url)])
    panel.orientation(common.VizOrientation.HORIZONTAL).reduce_options(build_last_value_reducer())
    # Without a display name, Grafana omits the label when there is only one bar.
    panel.display_name(legend.replace("{{", "${__field.labels.").replace("}}", "}"))
    return panel.thresholds(build_thresholds(alarm_value)).min(0).no_value("None").span(8).height(9)


def build_graph_panel(title: str, queries: Queries, unit: str = "short") -> timeseries.Panel:
    panel = timeseries.Panel().title(title).targets(build_targets(queries)).unit(unit)
    legend = common_builders.VizLegendOptions().show_legend(True)
    legend.placement(common.LegendPlacement.BOTTOM).display_mode(common.LegendDisplayMode.LIST)
    return panel.legend(legend).span(12).height(8)


def build_series_style(color: str, **custom: object) -> list[dashboard_models.DynamicConfigValue]:
    properties = {"color": {"mode": "fixed", "fixedColor": color}}
    properties |= {f"custom.{key}": value for key, value in custom.items()}
    return [dashboard_models.DynamicConfigValue(key, value) for key, value in properties.items()]


def build_query_variable(name: str, query: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(DATA_SOURCE).query(query)
    variable.refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable.sort(dashboard_models.VariableSort.NATURAL_ASC)


def build_label_variable(label: str, selector: str) -> dashboard.QueryVariable:
    return build_query_variable(label, f"label_values({selector}, {label})")


def select_all_values(variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    variable.current(dashboard_models.VariableOption(text="All", value="$__all"))
    return variable.include_all(True).multi(True)


def build_device_filter_variables() -> list[dashboard.QueryVariable]:
    """Return the variables of `LABEL_MATCHER`: any of the devices' labels, and its values."""
    # `ready` contributes `pipeline`, which keeps the matcher valid while no device has series.
    label = build_query_variable("label", "label_names(sensorcast_ready|sensorcast_device_value)")
    label.regex("/^(?!(?:__name__|job|instance|group|channel)$).+/")
    label.current(dashboard_models.VariableOption(text="device", value="device"))
    value = build_query_variable(
        "value", f"label_values({format_selector('device_value')}, $label)"
    )
    return [label, select_all_values(value).all_value(".*")]


def build_dashboard(
    name: str, title: str, panels: list[Panel], variables: list
) -> dashboard.Dashboard:
    builder = dashboard.Dashboard(f"sensorcast / {title}").uid(f"sensorcast-{name}")
    builder.tags(["sensorcast"]).refresh("30s").time("now-1h", "now")
    builder.tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
    link = dashboard.DashboardLink("sensorcast").type(dashboard_models.DashboardLinkType.DASHBOARDS)
    builder.link(link.tags(["sensorcast"]).include_vars(True).keep_time(True))
    builder.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    pipeline = build_label_variable("pipeline", "sensorcast_ready")
    # Unlike a list of all values, `.*` also matches the series of a config without `groups`.
    group = build_label_variable("group", 'sensorcast_devices{pipeline="$pipeline"}')
    for variable in [pipeline, select_all_values(group).all_value(".*"), *variables]:
        builder.with_variable(variable)
    for panel_id, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(panel_id).datasource(DATA_SOURCE))
    return builder


def build_fleet_dashboard() -> dashboard.Dashboard:
    incidents = f"max by (device, kind, channel) ({format_selector('incident', LABEL_MATCHER)})"
    scores, errors = (
        f"sort_desc(topk(15, max by (device) ({format_selector(metric, LABEL_MATCHER)})))"
        for metric in ("anomaly_score", "device_forecast_error")
    )
    buckets = format_rate("latency_seconds_bucket", "le")
    latency = {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 99)}
    readings = format_rate("readings_total", "outcome")
    aborted_transactions = format_rate("aborted_transactions_total")
    panels: list[Panel] = [
        build_stat_panel("Open incidents", format_total("incidents_open"), alarm_value=1),
        build_stat_panel("Devices", format_total("devices")),
        build_stat_panel("Workers", format_total("ready")),
        build_stat_panel("Rows per second", format_rate("rows_total")),
        build_device_bar_panel(
            "Open and recent incidents", "{{device}}: {{kind}} {{channel}}", incidents
        ),
        build_device_bar_panel("Highest scores (1 or more is anomalous)", "{{device}}", scores),
        build_device_bar_panel(
            "Highest forecast errors, in standard deviations", "{{device}}", errors, None
        ),
        build_graph_panel(
            "Open incidents by kind", {"{{kind}}": format_total("incidents_open", "kind")}
        ),
        build_graph_panel("Devices by status", {"{{status}}": format_total("devices", "status")}),
        build_graph_panel("Readings per second by outcome", {"{{outcome}}": readings}),
        build_graph_panel(
            "Lag in records", {"{{instance}}": format_total("lag_records", "instance")}
        ),
        build_graph_panel("Latency, from Kafka to commit", latency, "s"),
        build_graph_panel("Aborted transactions per second", {"aborted": aborted_transactions}),
    ]
    return build_dashboard("fleet", "Fleet", panels, build_device_filter_variables())


def build_device_dashboard() -> dashboard.Dashboard:
    metrics = {"measured": "device_value", "expected": "device_expected"}
    metrics |= {"upper": "device_normal_upper", "lower": "device_normal_lower"}
    metrics |= {"forecast": "device_forecast"}
    queries = {
        legend: f"max({format_selector(metric, DEVICE_MATCHER, CHANNEL_MATCHER)})"
        for legend, metric in metrics.items()
    }
    channel_panel = build_graph_panel(
        "$channel: measured, expected and normal range", queries, "none"
    )
    channel_panel.repeat("channel").repeat_direction("h").max_per_row(2).span(24)
    channel_panel.override_by_name("measured", build_series_style("text", lineWidth=2))
    channel_panel.override_by_name("forecast", build_series_style("blue"))
    channel_panel.override_by_name("expected", build_series_style("green"))
    band_style = build_series_style("green", lineWidth=0, fillBelowTo="lower", fillOpacity=20)
    channel_panel.override_by_name("upper", band_style)
    channel_panel.override_by_name("lower", build_series_style("green", lineWidth=0))

    score = f"max({format_selector('anomaly_score', DEVICE_MATCHER)})"
    score_panel = build_graph_panel("Anomaly score", {"score": score})
    threshold_style = common_builders.GraphThresholdsStyleConfig()
    score_panel.thresholds_style(threshold_style.mode(common.GraphThresholdsStyleMode.DASHED))
    score_panel.thresholds(build_thresholds(1)).min(0).axis_soft_max(1.2)

    incidents = f"max by (kind, channel) ({format_selector('incident', DEVICE_MATCHER)})"
    incident_panel = build_graph_panel("Incidents", {"{{kind}} {{channel}}": incidents})
    incident_panel.fill_opacity(40).min(0).no_value("None")
    incident_panel.axis_placement(common.AxisPlacement.HIDDEN)

    device_variable = build_label_variable("device", format_selector("device_value", LABEL_MATCHER))
    channel_variable = build_label_variable(
        "channel", format_selector("device_value", DEVICE_MATCHER)
    )
    variables = [
        *build_device_filter_variables(),
        device_variable,
        select_all_values(channel_variable),
    ]
    panels: list[Panel] = [score_panel, incident_panel, channel_panel]
    return build_dashboard("device", "Device", panels, variables)


def build_model_dashboard() -> dashboard.Dashboard:
    version = f"max by (group, model, network) ({format_selector('model_info')})"
    age = f"time() - min({format_selector('model_timestamp_seconds')})"
    by_channel, legend = "group, channel", "{{group}} {{channel}}"
    mae = format_error_ratio("absolute_error", "targets", by_channel, LEAD_MATCHER)
    rmse = f"sqrt({format_error_ratio('squared_error', 'targets', by_channel, LEAD_MATCHER)})"
    skill, coverage = format_skill(by_channel, LEAD_MATCHER), format_coverage("lead")
    drifting = f"max by (group, signal, channel) ({format_selector('drifting')})"
    # Every worker counts every decision, so the counts are aggregated with max, not sum.
    decisions = (
        f"max by (group, action) (increase({format_selector('learning_decisions_total')}[$window]))"
    )
    failures = format_sum(f"increase({format_selector('trainer_failures_total')}[$window])")
    panels: list[Panel] = [
        build_stat_panel("Model", version, legend="{{group}} {{network}} {{model}}"),
        build_stat_panel("Model age", age, "s"),
        build_stat_panel("Less error than the last value", format_skill(), "percentunit"),
        build_stat_panel("Inside the 90% band", format_coverage(), "percentunit"),
        build_graph_panel("Mean absolute error, $lead ahead", {legend: mae}),
        build_graph_panel("Root mean squared error, $lead ahead", {legend: rmse}),
        build_graph_panel("Skill by channel, $lead ahead", {legend: skill}, "percentunit"),
        build_graph_panel("Band coverage by lead", {"{{lead}} ahead": coverage}, "percentunit"),
        build_graph_panel("Drifting", {"{{signal}} of " + legend: drifting}).min(0).max(1),
        build_graph_panel("Trainer", {"{{group}} {{action}}": decisions, "failures": failures}),
    ]
    window_variable = dashboard.IntervalVariable("window").values("15m,1h,6h,1d")
    window_variable.current(dashboard_models.VariableOption(text="1h", value="1h"))
    lead_variable = build_label_variable("lead", format_selector("forecast_targets_total"))
    variables = [lead_variable, window_variable]
    return build_dashboard("model", "Forecast error and model health", panels, variables)


def format_runbook_entry(entry: str, panel_ids: Mapping[str, int]) -> str:
    """Link other entries to their panels, and replace links to other docs with the file's name."""

    def replace_link(match: re.Match[str]) -> str:
        label, file_name, anchor = match.groups()
        if file_name:
            return f"{label} (`docs/{file_name}`)"
        return f"[{label}](d/sensorcast-runbook?viewPanel={panel_ids[anchor]})"

    return re.sub(r"\[([^]]+)\]\(([\w./-]*)#?([\w-]*)\)", replace_link, entry.strip())


def build_runbook_dashboard() -> dashboard.Dashboard:
    """Return one panel per entry of the runbook, with the id that its alert's link contains."""
    panel_ids = {
        rule["alert"].lower(): int(rule["annotations"]["runbook"].rpartition("viewPanel=")[2])
        for group in yaml.safe_load(ALERT_RULES_FILE.read_text())["groups"]
        for rule in group["rules"]
    }
    introduction, *sections = RUNBOOK_FILE.read_text().removeprefix("# Runbook").split("\n## ")
    builder = dashboard.Dashboard("sensorcast / Runbook").uid("sensorcast-runbook")
    builder.tags(["sensorcast"]).description(introduction.strip())
    for section in sections:
        title, _, entry = section.partition("\n")
        panel = text.Panel().id(panel_ids[title.lower()]).title(title).span(12).height(10)
        builder.with_panel(panel.content(format_runbook_entry(entry, panel_ids)))
    return builder


def generate_dashboards() -> dict[str, str]:
    """Return the JSON text of each dashboard, by file name."""
    encoder = JSONEncoder(sort_keys=True, indent=1)
    builders = {
        "fleet.json": build_fleet_dashboard(),
        "device.json": build_device_dashboard(),
        "model.json": build_model_dashboard(),
        "runbook.json": build_runbook_dashboard(),
    }
    return {name: encoder.encode(builder.build()) + "\n" for name, builder in builders.items()}


if __name__ == "__main__":
    for file_name, content in generate_dashboards().items():
        (OUTPUT_DIRECTORY / file_name).write_text(content)
