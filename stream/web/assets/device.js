// Renders one device: its incidents, newest first, and its plots.

const MAX_RECENT_INCIDENTS = 3;

function formatReading({ channel, actual, expected, lower, upper }) {
  if (actual === null) return channel;
  if (expected === null) return `${channel} ${formatValue(actual)}`;
  const format = (value) => formatValue(value, upper - lower);
  const range = lower === null ? "" : ` (normal: ${format(lower)} to ${format(upper)})`;
  return `${channel} ${format(actual)}, expected ${format(expected)}${range}`;
}

// Returns the incident's channel and the score at the device's latest row, if that row is part of it.
function formatLatestRow(incident) {
  const { latest_row: row } = incident;
  if (!row) return incident.channels.map((cause) => cause.channel).join(", ");
  return `Latest row: ${formatReading(row)}${row.score === null ? "" : `, score ${formatScore(row.score)}`}.`;
}

function createOpenIncidentItem(incident) {
  const duration = formatDuration(incident.duration_ms), isSilence = incident.kind === "silence";
  const description = isSilence ? `No reading for ${duration}.` : formatLatestRow(incident);
  const alertText = isSilence ? "" : `, open for ${duration}. Alert of ${formatTime(incident.time)}: “${incident.summary}”`;
  const details = createElement("small", "", `since ${formatTime(incident.started)}${alertText}`);
  return createElement("li", "open", createElement("b", "", formatKind(incident.kind)), description, details);
}

function createPastIncidentItem(incident) {
  const [topCause, ...otherCauses] = incident.channels;
  const description = topCause ? [formatReading(topCause), ...otherCauses.map((cause) => cause.channel)].join("; ") : "";
  const interval = `${formatTime(incident.started)} to ${formatTime(incident.ended)} (${formatDuration(incident.duration_ms)})`;
  const details = createElement("small", "", interval + (incident.peak === null ? "" : `, peak score ${formatScore(incident.peak)}`));
  return createElement("li", "", createElement("b", "", `past ${formatKey(incident.kind)}`), description, details);
}

// Leaves unchanged items in place, so that a refresh does not clear a text selection.
function updateListItems(list, items) {
  while (list.children.length > items.length) list.lastChild.remove();
  items.forEach((item, index) => {
    if (!list.children[index]) list.append(item);
    else if (!list.children[index].isEqualNode(item)) list.children[index].replaceWith(item);
  });
}

function renderIncidents(incidents, omittedCount) {
  const items = incidents.map((incident) => (incident.ended === null ? createOpenIncidentItem : createPastIncidentItem)(incident));
  const olderItems = items.splice(MAX_RECENT_INCIDENTS);
  getElement("older").hidden = !olderItems.length;
  getElement("older-count").textContent = formatCount(olderItems.length + omittedCount, "earlier incident");
  if (omittedCount) olderItems.push(createElement("li", "note", `The oldest ${formatInteger(omittedCount)} are only in the alerts output.`));
  updateListItems(getElement("recent-incidents"), items);
  updateListItems(getElement("older-incidents"), olderItems);
}

// `name` is null if there is no device to display. `device` is null if `name` is unknown.
function renderDevice(name, device, note) {
  getElement("device-card").hidden = name === null;
  getElement("device").textContent = name;
  getElement("labels").textContent = device?.labels?.join("  ·  ") ?? "";
  getElement("legend").hidden = !device;
  renderIncidents(device?.incidents ?? [], device?.omitted_incident_count ?? 0);
  const channelNote = device?.omitted_channel_count ? `Not plotted: ${formatCount(device.omitted_channel_count, "more channel")}.` : "";
  getElement("plots-note").textContent = `${note} ${channelNote}`;
  return plotDevice(device);
}
