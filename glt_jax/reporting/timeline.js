// Draws the bins of timeline_bins.py as SVG, and zooms and pans over them.
// A position is a number of time steps from the first row. A time is in milliseconds.

const { bins, startTime, stepTime, unit, rateTitle } = JSON.parse(
  document.getElementById("timeline-data").textContent,
);
const chart = document.getElementById("timeline");
const readout = document.getElementById("timeline-readout");

const MARGIN = { left: 52, right: 8, bottom: 24 };
const TITLE_HEIGHT = 26;
const MIN_VIEW_STEPS = 10;
const MIN_DRAG_PIXELS = 6;
const MIN_TICK_PIXELS = 95;
const MAX_LINEAR_AXIS_RATIO = 30;
const [MINUTE, HOUR, DAY] = [60e3, 3600e3, 86400e3];
const TICK_INTERVALS = [
  ...[1, 5, 15, 30].map((count) => count * 1000),
  ...[1, 2, 5, 15, 30].map((count) => count * MINUTE),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 3, 7, 14, 28, 56, 91, 182, 364].map((count) => count * DAY),
];

// The bins, and the gaps between recordings, which are outages.
const intervals = bins.start.flatMap((start, index) => {
  const stop = start + bins.length[index];
  const bin = { start, stop };
  for (const name of ["low", "high", "rate", "event", "outage"]) bin[name] = bins[name][index];
  const nextStart = bins.start[index + 1];
  const gap = { start: stop, stop: nextStart, low: null, high: null, rate: null, outage: 1 };
  return nextStart > stop ? [bin, gap] : [bin];
});
const stepCount = intervals.at(-1).stop;
let view = { start: 0, stop: stepCount };
let plotWidth = 1;
let columns = [];
let dragStartX = null;

const convertToX = (position) =>
  MARGIN.left + ((position - view.start) * plotWidth) / (view.stop - view.start);
const convertToPosition = (x) =>
  view.start + ((x - MARGIN.left) / plotWidth) * (view.stop - view.start);
const convertToTime = (position) => startTime + position * stepTime;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
const getPointerX = (event) => event.clientX - chart.getBoundingClientRect().left;

function formatTime(time) {
  const length = stepTime < MINUTE ? 19 : 16;
  return new Date(time).toISOString().slice(0, length).replace("T", " ");
}

function appendElement(tag, attributes, text = "") {
  const element = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return chart.appendChild(element);
}

function selectExtreme(select, first, second) {
  return first === null || second === null ? (first ?? second) : select(first, second);
}

// Returns the extremes of the intervals under each pixel.
function computeColumns() {
  const result = Array(plotWidth);
  for (const interval of intervals) {
    if (interval.stop <= view.start || interval.start >= view.stop) continue;
    const first = clamp(Math.floor(convertToX(interval.start) - MARGIN.left), 0, plotWidth - 1);
    const end = clamp(Math.floor(convertToX(interval.stop) - MARGIN.left), first + 1, plotWidth);
    for (let index = first; index < end; index++) {
      const column = (result[index] ??= { ...interval });
      column.stop = interval.stop;
      column.low = selectExtreme(Math.min, column.low, interval.low);
      column.high = selectExtreme(Math.max, column.high, interval.high);
      column.rate = selectExtreme(Math.max, column.rate, interval.rate);
      column.event ||= interval.event;
      column.outage ||= interval.outage;
    }
  }
  return result;
}

// Returns the ticks of a y axis, and a function from a value to a fraction of the axis.
function buildScale(values, allowsLogarithm) {
  const numbers = values.filter((value) => value !== null);
  const [low, high] = numbers.length ? [Math.min(...numbers), Math.max(...numbers)] : [0, 1];
  if (allowsLogarithm && low > 0 && high > MAX_LINEAR_AXIS_RATIO * low) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.log10(high)];
    const length = Math.floor(last) - first + 1;
    return {
      ticks: Array.from({ length }, (_, index) => 10 ** (first + index)),
      normalise: (value) => (Math.log10(value) - first) / (last - first),
      isLogarithmic: true,
    };
  }
  const roughInterval = (high - low || Math.abs(high) || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(roughInterval));
  const interval = power * [1, 2, 5, 10].find((factor) => factor * power >= roughInterval);
  const first = Math.floor(low / interval);
  const count = Math.max(Math.ceil(high / interval) - first, 1);
  return {
    ticks: Array.from({ length: count + 1 }, (_, index) => (first + index) * interval),
    normalise: (value) => (value / interval - first) / count,
    isLogarithmic: false,
  };
}

function drawBand(name, top, height) {
  const segments = columns.map((column, index) =>
    column[name] ? `M${MARGIN.left + index} ${top}h1v${height}h-1z` : "",
  );
  appendElement("path", { class: name, d: segments.join("") });
}

// Draws a vertical line in each column, long enough to join that of the column before it.
function drawRanges(name, ranges, convertToY) {
  const segments = ranges.map(([low, high], index) => {
    if (high === null) return "";
    const [previousLow, previousHigh] = ranges[index - 1] ?? [];
    const top = convertToY(Math.max(high, previousLow ?? high));
    const bottom = convertToY(Math.min(low, previousHigh ?? low));
    return `M${MARGIN.left + index + 0.5} ${top.toFixed(1)}V${(bottom + 0.1).toFixed(1)}`;
  });
  appendElement("path", { class: name, d: segments.join("") });
}

function drawPanel({ name, title, height, getRange, allowsLogarithm }, top) {
  const ranges = columns.map(getRange);
  const scale = buildScale(ranges.flat(), allowsLogarithm);
  const convertToY = (value) => top + height * (1 - scale.normalise(value));
  drawBand("event", top, height);
  for (const tick of scale.ticks) {
    const y = convertToY(tick);
    appendElement("path", { class: "grid", d: `M${MARGIN.left} ${y}h${plotWidth}` });
    const notation = Math.abs(tick) >= 1e5 ? "compact" : "standard";
    const label = tick.toLocaleString("en", { notation, maximumSignificantDigits: 6 });
    appendElement("text", { x: MARGIN.left - 5, y: y + 4, "text-anchor": "end" }, label);
  }
  drawRanges(name, ranges, convertToY);
  const suffix = scale.isLogarithmic ? " (log scale)" : "";
  appendElement("text", { class: "title", x: MARGIN.left, y: top - 8 }, title + suffix);
}

function drawTimeAxis(y) {
  const [start, stop] = [convertToTime(view.start), convertToTime(view.stop)];
  const minInterval = ((stop - start) * MIN_TICK_PIXELS) / plotWidth;
  const interval =
    TICK_INTERVALS.find((value) => value >= minInterval) ?? DAY * Math.ceil(minInterval / DAY);
  for (let time = Math.ceil(start / interval) * interval; time <= stop; time += interval) {
    const x = convertToX((time - startTime) / stepTime);
    const [date, clock] = new Date(time).toISOString().split("T");
    const label = time % DAY ? clock.slice(0, interval < MINUTE ? 8 : 5) : date;
    const anchor = x > MARGIN.left + plotWidth - 30 ? "end" : "middle";
    appendElement("path", { class: "tick", d: `M${x} ${y}v5` });
    appendElement("text", { x, y: y + 18, "text-anchor": anchor }, label);
  }
}

function drawChart() {
  const width = chart.parentElement.clientWidth;
  plotWidth = Math.max(width - MARGIN.left - MARGIN.right, 1);
  columns = computeColumns();
  chart.replaceChildren();
  const panels = [
    {
      name: "reading",
      title: unit ? `Highest reading, ${unit}` : "Highest reading",
      height: 200,
      getRange: (column) => [column.low, column.high],
      allowsLogarithm: true,
    },
  ];
  if (rateTitle) {
    const getRange = (column) => [column.rate === null ? null : 0, column.rate];
    panels.push({ name: "rate", title: rateTitle, height: 100, getRange, allowsLogarithm: false });
  }
  let bottom = 0;
  for (const panel of panels) {
    drawPanel(panel, bottom + TITLE_HEIGHT);
    bottom += TITLE_HEIGHT + panel.height + 8;
  }
  drawBand("outage", bottom - 6, 6);
  drawTimeAxis(bottom);
  appendElement("rect", { id: "timeline-selection", height: bottom });
  chart.setAttribute("viewBox", `0 0 ${width} ${bottom + MARGIN.bottom}`);
  // Printed pages are counted before the redraw, so the height must not follow the width.
  chart.setAttribute("height", bottom + MARGIN.bottom);
  const [start, stop] = [view.start, view.stop].map(convertToTime).map(formatTime);
  document.getElementById("timeline-range").textContent = `${start} to ${stop}`;
}

function setView(start, stop) {
  const length = Math.min(Math.max(Math.round(stop - start), MIN_VIEW_STEPS), stepCount);
  const first = clamp(Math.round((start + stop - length) / 2), 0, stepCount - length);
  view = { start: first, stop: first + length };
  drawChart();
}

// Both arguments are multiples of the view's length.
function moveView(startShift, stopShift) {
  const length = view.stop - view.start;
  setView(view.start + startShift * length, view.stop + stopShift * length);
}

function showReadout(x) {
  const column = columns[clamp(Math.floor(x - MARGIN.left), 0, plotWidth - 1)];
  const reading = column.high === null ? "no reading" : `${formatNumber(column.high)} ${unit}`;
  const isMaximum = column.stop - column.start > 1 && column.high !== null;
  const parts = [isMaximum ? `up to ${reading}` : reading];
  if (column.rate !== null) parts.push(`site rate ${formatNumber(column.rate)} kg/h`);
  if (column.event) parts.push("in an event");
  readout.textContent = `${formatTime(convertToTime(column.start))}: ${parts.join(", ")}`;
}

const actions = {
  "zoom-in": () => moveView(0.25, -0.25),
  "zoom-out": () => moveView(-0.5, 0.5),
  earlier: () => moveView(-0.5, -0.5),
  later: () => moveView(0.5, 0.5),
  reset: () => setView(0, stepCount),
};
for (const [name, action] of Object.entries(actions)) {
  document.getElementById(`timeline-${name}`).addEventListener("click", action);
}
for (const link of document.querySelectorAll("a[data-start]")) {
  link.addEventListener("click", () => {
    const start = (Number(link.dataset.start) - startTime) / stepTime;
    const length = (Number(link.dataset.minutes) * MINUTE) / stepTime;
    const padding = Math.max(length / 4, MIN_VIEW_STEPS);
    setView(start - padding, start + length + padding);
  });
}
chart.addEventListener("pointerdown", (event) => {
  if (event.button) return;
  dragStartX = getPointerX(event);
  chart.setPointerCapture(event.pointerId);
  showReadout(dragStartX);
});
chart.addEventListener("pointermove", (event) => {
  const x = getPointerX(event);
  showReadout(x);
  if (dragStartX === null) return;
  const selection = document.getElementById("timeline-selection");
  selection.setAttribute("x", Math.min(x, dragStartX));
  selection.setAttribute("width", Math.abs(x - dragStartX));
});
chart.addEventListener("pointerup", (event) => {
  const x = getPointerX(event);
  if (dragStartX === null || Math.abs(x - dragStartX) < MIN_DRAG_PIXELS) return;
  const positions = [dragStartX, x].map((value) =>
    clamp(convertToPosition(value), view.start, view.stop),
  );
  setView(Math.min(...positions), Math.max(...positions));
});
chart.addEventListener("lostpointercapture", () => {
  dragStartX = null;
  document.getElementById("timeline-selection").setAttribute("width", 0);
});
chart.addEventListener("dblclick", actions.reset);
window.addEventListener("resize", drawChart);
window.matchMedia("print").addEventListener("change", drawChart);

document.getElementById("timeline-viewer").hidden = false;
drawChart();
