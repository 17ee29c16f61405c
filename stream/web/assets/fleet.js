// Renders the banner, the device ranking and the model panel of the live page and the report.

const STATUS_LABELS = { ok: "normal" };
const LEARNING_ACTION_LABELS = {
  trained: "Trained a model", refitted: "Refitted the linear and seasonal forecasters", promoted: "Fine-tuned the model",
  rejected: "Rejected a candidate model", rolled_back: "Rolled the model back",
};
const MAX_EVENTS = 12;

const formatStatus = (status) => STATUS_LABELS[status] ?? formatKey(status);

function formatIncidentKind(device) {
  const channels = device.channels.slice(0, 2).join(" and ");
  return formatKind(device.incident_kind) + (channels ? ` in ${channels}` : "");
}

function renderBanner(className, headline, detail) {
  getElement("banner").className = className;
  getElement("headline").textContent = headline;
  getElement("detail").textContent = detail;
}

function formatAlertingDevices(fleet) {
  const topDevices = fleet.ranking.filter((device) => device.incident_kind).slice(0, 3);
  const omittedCount = fleet.alerting_device_count - topDevices.length;
  const suffix = omittedCount > 0 ? [`${formatInteger(omittedCount)} more`] : [];
  return [...topDevices.map((device) => `${device.name}: ${formatIncidentKind(device)}`), ...suffix].join("  ·  ");
}

function formatDeviceState(device) {
  if (device.missed_span_count) return `missed ${formatInteger(device.missed_span_count)} of ${formatCount(device.span_count, "labelled fault")}`;
  if (device.incident_kind === "anomaly" && device.score !== null && device.score < 1) return "recovering from an anomaly";
  if (device.incident_kind) return formatIncidentKind(device);
  if (device.score >= 1) return "unusual, but no incident";
  return formatStatus(device.status) + (device.status === "warming_up" ? `, ${formatPercent(device.progress)}` : "");
}

function createRankingButton(name) {
  const label = createElement("span", "label", createElement("span", "name", name), " ", createElement("span", "state"));
  return Object.assign(createElement("button", "", label, createElement("span", "score")), { value: name });
}

function updateRankingButton(button, className, state, score) {
  button.className = className;
  button.querySelector(".state").textContent = state;
  button.querySelector(".score").textContent = formatScore(score);
}

// Each device keeps its button. The focused button is never detached, which would remove the focus.
function renderRanking(devices, displayedName) {
  const list = getElement("ranking"), focusedButton = list.querySelector(":focus");
  const existingButtons = new Map([...list.children].map((button) => [button.value, button]));
  const buttons = devices.map((device) => {
    const button = existingButtons.get(device.name) ?? createRankingButton(device.name);
    const className = device.missed_span_count ? "missed" : device.incident_kind ? "alerting" : "";
    updateRankingButton(button, className, formatDeviceState(device), device.score);
    return button;
  });
  if (focusedButton && !buttons.includes(focusedButton)) {
    updateRankingButton(focusedButton, "", "no longer ranked", null);
    buttons.push(focusedButton);
  }
  for (const button of buttons) button.setAttribute("aria-pressed", button.value === displayedName);
  if (!focusedButton) return list.replaceChildren(...buttons);
  for (const button of existingButtons.values()) if (button !== focusedButton) button.remove();
  const focusedIndex = buttons.indexOf(focusedButton);
  focusedButton.before(...buttons.slice(0, focusedIndex));
  focusedButton.after(...buttons.slice(focusedIndex + 1));
}

function renderAccuracy(leadMetrics, step) {
  const rows = leadMetrics
    .filter(({ skill, coverage }) => skill !== null || coverage !== null)
    .map(({ lead, skill, coverage }) => [`${lead} × ${step}`, formatPercent(skill), formatPercent(coverage)]);
  const header = ["Forecast ahead", "Less error than last value", "Inside the 90% band"];
  getElement("accuracy").replaceChildren(rows.length ? createTable(header, rows) : "");
}

function renderEvents(events) {
  const formatEvent = (event) =>
    event.signal
      ? `Drift in ${event.signal === "error" ? "the forecast error of " : ""}${event.channel}`
      : LEARNING_ACTION_LABELS[event.action] + (event.action !== "rejected" && event.model ? ` (${event.model})` : "");
  // Only the latest refit is listed: refits are frequent and would displace all other events.
  const latestRefit = events.find((event) => event.action === "refitted");
  const listedEvents = events.filter((event) => event.action !== "refitted" || event === latestRefit).slice(0, MAX_EVENTS);
  getElement("events").replaceChildren(
    ...listedEvents.map((event) => {
      const time = createElement("time", "", formatTime(event.time));
      const item = createElement("li", event.signal ? "drift" : "", time, formatEvent(event));
      return Object.assign(item, { title: event.reason ?? "" });
    }),
  );
}
