// The live page: polls the worker's API, and shows the most urgent device until the user selects one.

const REFRESH_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 10000;
// The worker's loop normally sends several heartbeats per second.
const MAX_HEARTBEAT_AGE_MS = 10000;
let followedDevice = null, latestRefreshId = 0, latestResponseTime = Date.now(), refreshTimer;

async function fetchView(endpoint, query) {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`api/${endpoint}?${new URLSearchParams(query)}`, { signal });
  return response.ok ? response.json() : null;
}

function renderFleetBanner(fleet) {
  const { device_count: deviceCount, alerting_device_count: alertingCount, status_counts: statusCounts, health } = fleet;
  const isStalled = health.is_ready && fleet.heartbeat_age_ms > MAX_HEARTBEAT_AGE_MS;
  if (isStalled || (deviceCount && !health.is_ready)) {
    const cause = isStalled ? `Its loop has sent no heartbeat for ${formatDuration(fleet.heartbeat_age_ms)}.` : "It is not consuming from Kafka.";
    renderBanner("stale", "This worker is not scoring", `${cause} The data below is out of date.`);
  } else if (alertingCount) {
    const verb = alertingCount === 1 ? "needs" : "need";
    const detail = getElement("search").value ? "" : formatAlertingDevices(fleet);
    renderBanner("alerting", `${formatInteger(alertingCount)} of ${formatCount(deviceCount, "device")} ${verb} attention`, detail);
  } else if (!deviceCount) {
    renderBanner("", "Waiting for readings", health.is_ready ? "No device has sent a row yet." : "Starting up.");
  } else {
    const nonzeroCounts = Object.entries(statusCounts).filter(([, count]) => count);
    const detail = nonzeroCounts.map(([status, count]) => `${formatInteger(count)} ${formatStatus(status)}`).join("  ·  ");
    renderBanner(statusCounts.ok ? "healthy" : "", statusCounts.ok ? "No open incident" : "No scores yet", detail);
  }
}

function renderFleet(fleet) {
  const { health } = fleet;
  renderFleetBanner(fleet);
  const backlog = health.is_caught_up ? "" : ` · catching up, ${formatCount(health.lag_records, "record")} remaining`;
  const latestTime = fleet.latest_time === null
    ? ""
    : ` · newest ${formatTime(fleet.latest_time)} ${fleet.timezone}, received ${formatDuration(fleet.data_age_ms)} ago`;
  getElement("context").textContent = formatCount(fleet.row_count, "row") + latestTime + backlog;
  const isTruncated = fleet.ranking.length < fleet.device_count;
  getElement("ranking-note").textContent = isTruncated ? `${fleet.ranking.length} of ${formatCount(fleet.device_count, "device")}` : "";
}

// `model` is that of the displayed device's group.
function renderModel(model) {
  getElement("model-group").textContent = model.group === null ? "" : `group ${model.group}`;
  const driftingChannels = [...new Set(Object.values(model.drifting_channels).flat())];
  getElement("model").replaceChildren(
    model.network
      ? `${model.network === "card" ? "CARD" : "Informer"} is serving, version ${model.id}. `
      : model.warm_up_progress < 1
        ? `No network is trained on this data yet. ${formatPercent(model.warm_up_progress)} of the required rows have arrived. `
        : "The first network for this data is training. ",
    driftingChannels.length ? createElement("b", "drift", `Drifting: ${driftingChannels.join(", ")}.`) : "No drift.",
  );
  renderAccuracy(model.accuracy, model.step);
  renderEvents(model.events);
}

// Devices with similar scores change rank at every refresh, so without a selection the followed
// device is replaced only by a search, or a device of higher urgency.
function chooseDisplayedDevice(ranking) {
  const current = ranking.find((device) => device.name === followedDevice);
  const getUrgency = (device) => (device?.incident_kind ? 1 + (device.score >= 1) : 0);
  const keepCurrent = followedDevice !== null && !getElement("search").value && getUrgency(current) >= getUrgency(ranking[0]);
  return getUrlParameter("device") ?? (keepCurrent ? followedDevice : ranking[0]?.name ?? null);
}

async function refreshPage() {
  const refreshId = ++latestRefreshId;
  clearTimeout(refreshTimer);
  try {
    const fleet = await fetchView("fleet", { search: getElement("search").value });
    const name = chooseDisplayedDevice(fleet.ranking);
    const [device, model] = await Promise.all([name === null ? null : fetchView("device", { name }), fetchView("model", { name: name ?? "" })]);
    if (refreshId !== latestRefreshId) return;
    latestResponseTime = Date.now();
    followedDevice = device && getUrlParameter("device") === null ? name : null;
    renderFleet(fleet);
    renderModel(model);
    renderRanking(fleet.ranking, name);
    const note = !device ? "This worker has no such device. Another worker may have it." : device.times.length ? "" : "Fetching its rows…";
    await renderDevice(name, device, note);
  } catch (error) {
    console.warn(error);
    if (refreshId !== latestRefreshId) return;
    renderBanner("stale", "No answer from sensorcast", `The data below is ${formatDuration(Date.now() - latestResponseTime)} old. Retrying.`);
  }
  if (refreshId === latestRefreshId) refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

const renderUrl = startNavigation(() => {
  getElement("search").value = getUrlParameter("search") ?? "";
  return refreshPage();
});
getElement("search").oninput = ({ target }) => {
  history.replaceState(null, "", formatFragment({ search: target.value }));
  renderUrl();
};
