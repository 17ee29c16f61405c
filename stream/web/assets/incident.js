// The page of `incidents show`: renders the one device that is embedded in the HTML file.

const { incident, device, step, timezone } = JSON.parse(document.body.dataset.report);

const labels = Object.entries(incident.labels).map(([name, value]) => `${name}: ${value}`);
renderBanner("alerting", `${device.name}: ${formatKind(incident.kind)}`, incident.summary);
getElement("context").textContent = [incident.id, ...labels, `step ${step}`, `times in ${timezone}`].join(" · ");
renderDevice(
  device.name,
  device.times.length ? device : null,
  device.times.length
    ? "The expected value and normal range are those that were published: for each row, of its three highest-scoring channels."
    : "The topics no longer have rows from the time of this incident.",
);
