// Text formatting and DOM construction. User-supplied text is inserted only as text nodes.

const INCIDENT_KIND_LABELS = { silence: "silent", forecast_limit: "nearing a limit" };
const DURATION_UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];

const getElement = (id) => document.getElementById(id);
const formatKey = (key) => key.replaceAll("_", " ");
const formatKind = (kind) => INCIDENT_KIND_LABELS[kind] ?? formatKey(kind);
const formatInteger = (integer) => integer.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (ratio) => (ratio === null ? "–" : `${Math.round(100 * ratio)}%`);
const formatTime = (time) => new Date(time).toISOString().slice(0, 19).replace("T", " ").replace(/:00$/, "");
// Rounds down, so that a score below 1 is never displayed as 1.
const formatScore = (score) =>
  score === null ? "–" : score >= 1000 ? "999+" : (Math.floor(100 * score) / 100).toFixed(score < 10 ? 2 : 0);

// Rounds to about 1% of `scale`, or without one to six significant digits.
function formatValue(value, scale = 0) {
  const getExponent = (number) => Math.floor(Math.log10(Math.abs(number)));
  const digitCount = scale > 0 ? Math.min(Math.max(getExponent(value) - getExponent(scale) + 3, 1), 15) : 6;
  return String(Number(value.toPrecision(digitCount)));
}

// Returns the two most significant units of a duration, such as "2h 5m".
function formatDuration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const index = DURATION_UNITS.findIndex(([, unitSeconds]) => seconds >= unitSeconds);
  if (index < 0) return "0s";
  const [[unit, unitSeconds], [minorUnit, minorSeconds] = ["", 1]] = DURATION_UNITS.slice(index);
  const minorCount = Math.floor((seconds % unitSeconds) / minorSeconds);
  return `${Math.floor(seconds / unitSeconds)}${unit}${minorCount ? ` ${minorCount}${minorUnit}` : ""}`;
}

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// Each cell has its column's title as `data-label`, which page.css displays when it stacks a table.
function createTable(header, rows) {
  const createCell = (content, column) => {
    const cell = createElement("td", "", content);
    if (header?.[column]) cell.dataset.label = header[column];
    return cell;
  };
  const headerRows = header ? [createElement("tr", "", ...header.map((title) => createElement("th", "", title)))] : [];
  return createElement("table", "", ...headerRows, ...rows.map((row) => createElement("tr", "", ...row.map(createCell))));
}
