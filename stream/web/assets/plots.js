// Plots the score and channels of one device, in panels that share a time axis.

const COLORS = {
  value: "#1c2733", forecast: "#1f6fd6", band: "rgba(31,111,214,0.17)", horizon: "rgba(31,111,214,0.05)",
  expected: "#1b7a43", normal: "rgba(27,122,67,0.2)",
  incident: "rgba(214,45,45,0.12)", alarm: "#c62828", caught: "#6a3fb5", missed: "#e08600", grid: "#e8ecf1",
};
const PANEL_HEIGHT = 108;
const TITLE_HEIGHT = 26;
const LABEL_BAR_HEIGHT = 5;

// The device that is plotted, with its latest data.
let plottedDevice = null;

// Plotly interprets tags and entities in labels, so user-supplied text must be escaped.
const escapeLabel = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

// Plotly draws a time string unchanged, but would convert a number to the browser's time zone.
const formatPlotTime = (time) => new Date(time).toISOString().slice(0, -1);

function createLineTrace(x, y, yaxis, name, color, overrides = {}) {
  return { x, y, yaxis, name, mode: "lines", line: { color, width: 1.4 }, ...overrides };
}

// Each contiguous segment is a separate polygon, because one filled area would span the gaps.
function createBandTrace(times, lower, upper, yaxis, fillcolor) {
  const x = [], y = [];
  for (let start = 0, end = 0; end <= times.length; end++) {
    if (end < times.length && lower[end] !== null && upper[end] !== null) continue;
    if (end > start) {
      const segmentTimes = times.slice(start, end);
      x.push(...segmentTimes, ...segmentTimes.reverse(), null);
      y.push(...upper.slice(start, end), ...lower.slice(start, end).reverse(), null);
    }
    start = end + 1;
  }
  return { x, y, yaxis, mode: "none", fill: "toself", fillcolor, hoverinfo: "skip" };
}

// Returns trace options that add a marker to each value with no neighbor, which no line would show.
function getIsolatedPointOptions(values) {
  const isIsolated = (row) => (values[row - 1] ?? values[row + 1] ?? null) === null;
  if (!values.some((value, row) => value !== null && isIsolated(row))) return {};
  return { mode: "lines+markers", marker: { size: values.map((_, row) => (isIsolated(row) ? 4 : 0)) } };
}

function createChannelTraces({ history, forecast }, times, forecastTimes, yaxis) {
  const thinLine = { line: { color: COLORS.forecast, width: 0.7 } };
  return [
    createBandTrace(times, history.normal_lower, history.normal_upper, yaxis, COLORS.normal),
    createBandTrace(forecastTimes, forecast.lower, forecast.upper, yaxis, COLORS.band),
    createLineTrace(times, history.forecast, yaxis, "forecast", COLORS.forecast, thinLine),
    createLineTrace(times, history.expected, yaxis, "expected", COLORS.expected),
    createLineTrace(forecastTimes, forecast.value, yaxis, "forecast", COLORS.forecast, getIsolatedPointOptions(forecast.value)),
    createLineTrace(times, history.value, yaxis, "measured", COLORS.value, getIsolatedPointOptions(history.value)),
  ];
}

// Returns one shape for all `intervals`, because Plotly takes seconds to draw hundreds of shapes.
// `bottom` and `top` are fractions of the figure's height.
function createIntervalShape(intervals, fillcolor, bottom = 0, top = 1) {
  const formatPathTime = (time) => formatPlotTime(time).replace("T", "_");
  const rectangles = intervals
    .map((interval) => interval.map(formatPathTime))
    .map(([start, end]) => `M${start},${bottom}L${end},${bottom}L${end},${top}L${start},${top}Z`);
  const style = { fillcolor, fillrule: "nonzero", line: { width: 0 }, layer: "below" };
  return { type: "path", yref: "paper", path: rectangles.join(""), visible: intervals.length > 0, ...style };
}

// Returns the shaded incidents and forecast horizon, a bar above each panel for the labelled spans,
// and the line at the anomaly threshold. `panelTops` and `barHeight` are fractions of the height.
function createShapes(device, panelTops, barHeight) {
  const firstTime = device.times[0], lastTime = device.times.at(-1);
  // The margin keeps a span of one row visible.
  const margin = (lastTime - firstTime) / 800;
  const clipSpans = (spans) =>
    spans
      .filter(({ started, ended }) => (ended ?? lastTime) >= firstTime && started <= lastTime)
      .map(({ started, ended }) => [Math.max(started, firstTime) - margin, Math.min(ended ?? lastTime, lastTime) + margin]);
  const createLabelBars = (isCaught, color) => {
    const intervals = clipSpans(device.labelled_spans?.filter((span) => span.is_caught === isCaught) ?? []);
    return panelTops.map((top) => createIntervalShape(intervals, color, top, top + barHeight));
  };
  const horizon = device.forecast_times.length ? [[lastTime, device.forecast_times.at(-1)]] : [];
  return [
    createIntervalShape(clipSpans(device.incidents), COLORS.incident),
    createIntervalShape(horizon, COLORS.horizon),
    ...createLabelBars(true, COLORS.caught),
    ...createLabelBars(false, COLORS.missed),
    { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: COLORS.alarm, width: 1, dash: "dash" } },
  ].filter((shape) => shape.visible !== false);
}

function createPanelTitle(name, isHighlighted, top) {
  return {
    text: `<b>${escapeLabel(name)}</b>`, xref: "paper", yref: "paper", x: 0, y: top, showarrow: false,
    xanchor: "left", yanchor: "bottom", yshift: LABEL_BAR_HEIGHT - 2, font: { size: 13, color: isHighlighted ? COLORS.alarm : COLORS.value },
  };
}

function drawFigure(container, device) {
  const times = device.times.map(formatPlotTime), forecastTimes = device.forecast_times.map(formatPlotTime);
  const contributingChannels = new Set(device.incidents[0]?.channels.map((cause) => cause.channel));
  const panelNames = ["anomaly score", ...device.channels.map((channel) => channel.name)];
  const height = panelNames.length * PANEL_HEIGHT;
  const layout = {
    height: height + 50, margin: { l: 52, r: 8, t: 42, b: 8 }, showlegend: false, hovermode: "x unified",
    font: { family: getComputedStyle(container).fontFamily, size: 11, color: "#5b6776" },
    xaxis: { type: "date", side: "top", anchor: "free", position: 1, gridcolor: COLORS.grid, tickangle: 0, nticks: Math.round(container.clientWidth / 90) },
    annotations: [],
  };
  const panelTops = panelNames.map((_, index) => 1 - (index * PANEL_HEIGHT + TITLE_HEIGHT) / height);
  layout.shapes = createShapes(device, panelTops, LABEL_BAR_HEIGHT / height);
  panelNames.forEach((name, index) => {
    const top = panelTops[index];
    const domain = [Math.max(1 - (index + 1) / panelNames.length, 0), top];
    layout[`yaxis${index ? index + 1 : ""}`] = { domain, gridcolor: COLORS.grid, zeroline: false, nticks: 4 };
    layout.annotations.push(createPanelTitle(name, index > 0 && contributingChannels.has(name), top));
  });
  layout.yaxis.range = [0, 1.1 * Math.max(1.2, ...device.scores)];
  if (forecastTimes.length) {
    const title = createPanelTitle("forecast", false, layout.yaxis.domain[1]);
    layout.annotations.push({ ...title, x: 1, xanchor: "right", font: { size: 12, color: COLORS.forecast } });
  }
  const traces = [
    createLineTrace(times, device.scores, "y", "score", COLORS.alarm, getIsolatedPointOptions(device.scores)),
    ...device.channels.flatMap((channel, index) => createChannelTraces(channel, times, forecastTimes, `y${index + 2}`)),
  ];
  return Plotly.react(container, traces, layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
}

// Plots `device`, unless the user has zoomed in on it: the plot then stays paused until `resetZoom`.
async function plotDevice(device) {
  const container = getElement("plots"), zoomNotice = getElement("zoom-notice");
  if (device?.name !== plottedDevice?.name) zoomNotice.hidden = true;
  plottedDevice = device;
  if (!zoomNotice.hidden) return;
  if (!device?.times.length) return Plotly.purge(container);
  // Plotly adds the method `on` at the first plot, and `purge` removes it with its listeners.
  const hasListeners = Boolean(container.on), drawing = drawFigure(container, device);
  if (!hasListeners) {
    container.on("plotly_doubleclick", resetZoom);
    container.on("plotly_relayout", (changes) => {
      if (Object.keys(changes).some((key) => key.includes(".range["))) zoomNotice.hidden = false;
    });
  }
  await drawing;
}

function resetZoom() {
  getElement("zoom-notice").hidden = true;
  plotDevice(plottedDevice);
}

getElement("reset-zoom").onclick = resetZoom;
// Plotly would handle a swipe as a zoom, and prevent scrolling.
getElement("plots").addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
