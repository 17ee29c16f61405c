// The backtest report: renders the data that is embedded in the HTML file.

// Keys of summary.json whose values are long, or are shown elsewhere on the page.
const COLLAPSED_KEYS = ["file", "errors_by_channel", "drift", "learning", "model_versions", "last_model"];

const report = JSON.parse(document.body.dataset.report);

function renderSelectedDevice() {
  const name = getUrlParameter("device") ?? report.plots[0]?.name ?? null;
  const device = report.plots.find((plot) => plot.name === name);
  renderRanking(report.ranking, name);
  if (!device) return renderDevice(name, null, "This report has no plot of this device.");
  const downsamplingNote = `Of ${formatCount(device.row_count, "row")}, the plots show the highest-scoring one in each of ${formatCount(device.times.length, "interval")}.`;
  return renderDevice(name, device, device.row_count > device.times.length ? downsamplingNote : "");
}

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

// Converts {forecast: {mae: 1}} to [["forecast mae", 1]].
const flattenRecord = (record) =>
  Object.entries(record).flatMap(([key, value]) =>
    isRecord(value) ? flattenRecord(value).map(([innerKey, innerValue]) => [`${key} ${innerKey}`, innerValue]) : [[key, value]],
  );

function createRecordTable(rowLabels, records) {
  const rows = records.map((record) => new Map(flattenRecord(record)));
  const columns = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  const formatCells = (row) => columns.map((column) => formatSummaryValue(row.get(column) ?? null, column));
  return createTable(["", ...columns.map(formatKey)], rows.map((row, index) => [rowLabels[index], ...formatCells(row)]));
}

// Returns any value of summary.json as a string or a table element. `formatName` labels its entries.
function formatSummaryValue(value, key, formatName = String) {
  if (typeof value === "number" && key === "time") return `${formatTime(value)} UTC`;
  if (typeof value === "number") return value.toLocaleString("en", Number.isInteger(value) ? {} : { maximumSignificantDigits: 4 });
  if (value === null || typeof value !== "object") return String(value ?? "–");
  const items = Object.values(value);
  if (!items.length) return "none";
  if (items.every(isRecord)) return createRecordTable(isRecord(value) ? Object.keys(value).map(formatName) : items.map((_, index) => index + 1), items);
  if (!isRecord(value)) return items.map((item) => formatSummaryValue(item)).join(", ");
  return createTable(null, Object.entries(value).map(([name, item]) => [formatName(name), formatSummaryValue(item, name, formatName)]));
}

function createSummaryRow([key, value]) {
  const isCollapsed = COLLAPSED_KEYS.includes(key);
  // Collapsed values contain the names of channels and columns, which must be displayed unchanged.
  const content = formatSummaryValue(value, key, isCollapsed ? String : formatKey);
  return [formatKey(key), isCollapsed ? createElement("details", "", createElement("summary", "", "show"), content) : content];
}

function renderDetectionBanner(detection) {
  const { incidents_labelled: labelledCount, incidents_caught: caughtCount, false_incidents: falseCount } = detection;
  const missedCount = labelledCount - caughtCount;
  const headline = `Caught ${formatInteger(caughtCount)} of ${formatCount(labelledCount, "labelled fault")}, missed ${formatInteger(missedCount)}`;
  const delay = caughtCount ? ` The median delay of a caught fault is ${formatDuration(1000 * detection.median_delay_seconds)}.` : "";
  const detail = `${formatCount(report.incident_count, "incident")} opened, with ${formatCount(falseCount, "false alarm")}.${delay}`;
  renderBanner(missedCount || falseCount ? "alerting" : "healthy", headline, detail);
}

function renderReportBanner() {
  const deviceCountText = formatCount(report.device_count, "device");
  if (report.summary.detection?.incidents_labelled) {
    renderDetectionBanner(report.summary.detection);
  } else if (report.incident_count) {
    const headline = `${formatCount(report.incident_count, "incident")} on ${formatInteger(report.alerting_device_count)} of ${deviceCountText}`;
    renderBanner("alerting", headline, formatAlertingDevices(report));
  } else if (report.ranking.some((device) => device.score !== null)) {
    renderBanner("healthy", "No incident", `${formatCount(report.row_count, "row")} of ${deviceCountText}`);
  } else {
    renderBanner("", "No row was scored", "No device had enough rows to warm up. See the summary below.");
  }
}

function renderSensitivities(entries, detection) {
  const formatLabelCells = (entry) => [`${formatPercent(entry.recall)} (${formatInteger(entry.incidents_caught)})`, formatInteger(entry.false_incidents)];
  const rows = entries.map((entry) => [
    entry.sensitivity === report.sensitivity ? createElement("b", "", `${entry.sensitivity} (this run)`) : entry.sensitivity,
    formatInteger(entry.incidents),
    ...(detection ? formatLabelCells(entry) : []),
  ]);
  getElement("sensitivities").hidden = !entries.length;
  getElement("sensitivities").append(createTable(["Sensitivity", "Incidents", ...(detection ? ["Faults caught", "False alarms"] : [])], rows));
}

const { sensitivities = [], ...summary } = report.summary;
renderReportBanner();
renderSensitivities(sensitivities, summary.detection);
getElement("context").textContent = `${formatCount(report.row_count, "row")} · step ${report.step} · times in ${report.timezone}`;
if (report.ranking.length < report.device_count) {
  getElement("ranking-note").textContent = `${report.ranking.length} of ${formatCount(report.device_count, "device")}; scores.parquet has all.`;
}
getElement("label-legend").hidden = !report.summary.detection;
renderAccuracy(report.accuracy, report.step);
renderEvents(report.events);
getElement("summary").append(createTable(null, Object.entries(summary).map(createSummaryRow)));
startNavigation(renderSelectedDevice);
