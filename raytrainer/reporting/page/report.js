// Draws each figure from the JSON beside it (a Chart of curves.py), and wires up the controls.
"use strict";

const STYLES = {
  line: { mode: "lines", line: { width: 1.6 } },
  faint: { mode: "lines", line: { width: 1 }, opacity: 0.35 },
  dashed: { mode: "lines", line: { width: 1.4, dash: "4px,3px" } },
  points: { mode: "lines+markers", line: { width: 2 }, marker: { size: 5.5 } },
  dot: { mode: "markers", marker: { size: 9 } },
  ring: { mode: "markers", marker: { size: 8, symbol: "circle-open", line: { width: 1.5 } } },
  cross: { mode: "markers", marker: { size: 10, symbol: "x" } },
  star: { mode: "markers", marker: { size: 15, symbol: "star" } },
};
const RULED = ["rollback", "restart", "reset"];
const MOST_MARKERS = 80;
const GRID = "rgba(128, 132, 144, 0.16)";

const view = { axis: "step", range: null, hidden: new Set(), stressed: null };
const figures = [...document.querySelectorAll("figure")].map((element) => ({
  chart: JSON.parse(element.querySelector("script").textContent),
  plot: element.querySelector(".plot"),
  log: element.querySelector("input"),
}));
const overProgress = figures.filter(({ chart }) => !chart.own_axis);
const allCurves = overProgress.flatMap(({ chart }) => chart.curves);
const longest = Math.max(0, ...allCurves.map(({ x }) => x.time.at(-1)));
const [unitSeconds, unit] = longest > 3 * 3600 ? [3600, " h"] : longest > 300 ? [60, " min"] : [1, " s"];
const AXES = {
  step: { tickformat: ",~f", hover: "step %{x:,}" },
  tokens: { tickformat: "~s", hover: "%{x:.4~s} tokens" },
  time: { ticksuffix: unit, hover: `%{x:.4~g}${unit}` },
};

// Plotly reads its labels as markup.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => text.match(/\S.{0,59}(?=\s|$)|\S{1,60}/gs)?.map(asText).join("<br>") ?? "";

function places({ x }) {
  if (x.own) return x.own.map((value) => (typeof value === "string" ? asText(value) : value));
  return view.axis === "time" ? x.time.map((seconds) => seconds / unitSeconds) : x[view.axis];
}

function curveTrace(curve, chart) {
  const style = STYLES[curve.style];
  const dimmed = view.stressed !== null && curve.run !== "" && curve.run !== view.stressed;
  const crowded = curve.style === "points" && curve.y.length > MOST_MARKERS;
  const value = `<b>%{y:${chart.scale.format.replace(".4", ".5")}}</b> at ${AXES[view.axis].hover}`;
  return {
    ...style,
    mode: curve.y.length === 1 ? "markers" : crowded ? "lines" : style.mode,
    x: places(curve),
    y: curve.y,
    line: { ...style.line, color: curve.colour, simplify: false },
    marker: { ...style.marker, color: curve.colour },
    opacity: (style.opacity ?? 1) * (dimmed ? 0.15 : 1),
    visible: !view.hidden.has(curve.run),
    meta: wrapped(curve.name),
    text: curve.notes?.map(wrapped),
    hovertemplate: `${curve.notes ? "%{text}" : `%{meta}<br>${value}`}<extra></extra>`,
  };
}

// Signs for the values that a ceiling cuts off.
function peakTrace(curves, ceiling) {
  const peaks = curves.flatMap((curve) => {
    const x = places(curve);
    return curve.y.flatMap((y, at) => (y > ceiling ? [{ x: x[at], y, colour: curve.colour }] : []));
  });
  const highest = peaks.reduce((best, peak) => (peak.y > best.y ? peak : best), peaks[0]);
  return {
    x: peaks.map(({ x }) => x),
    y: peaks.map(() => ceiling * 0.98),
    customdata: peaks.map(({ y }) => y),
    mode: "markers+text",
    marker: { symbol: "triangle-up", size: 8, color: peaks.map(({ colour }) => colour) },
    text: peaks.map((peak) => (peak === highest ? ` ${Number(peak.y.toPrecision(3))}` : "")),
    textposition: "middle right",
    cliponaxis: false,
    hovertemplate: `<b>%{customdata:.5~g}</b> at ${AXES[view.axis].hover}<extra></extra>`,
  };
}

function verticalScale({ curves, scale }, log) {
  const [low, high] = [Math.min, Math.max].map((most) => most(...curves.map(({ y }) => most(...y))));
  const shared = { tickformat: scale.format, rangemode: scale.from_zero ? "tozero" : "normal" };
  // Over a few decades, Plotly's own choice of a tick at every digit is too dense to read.
  if (log) return { ...shared, type: "log", dtick: high > 5 * low && high < 300 * low ? "D2" : undefined };
  const limits = scale.ceiling ? { clipmax: scale.ceiling, minallowed: low - 0.05 * (scale.ceiling - low) } : {};
  return { ...shared, type: "linear", autorangeoptions: limits };
}

function wholeRange() {
  const end = Math.max(0, ...allCurves.filter(({ run }) => !view.hidden.has(run)).map((curve) => places(curve).at(-1))) || 1;
  return [-0.01 * end, 1.01 * end];
}

function markTraces(marks, row, rows) {
  const x = places(marks);
  const shared = { yaxis: "y2", visible: !view.hidden.has(marks.run) };
  const signs = {
    ...shared,
    x,
    y: x.map(() => rows - row - 0.5),
    mode: "text",
    text: marks.sign,
    textfont: { color: marks.colour, size: 11 },
    hovertext: marks.notes.map(wrapped),
    hoverinfo: "text",
    hoverlabel: { bgcolor: marks.colour },
  };
  const rules = {
    ...shared,
    yaxis: "y3",
    x: x.flatMap((place) => [place, place, null]),
    y: x.flatMap(() => [0, 1, null]),
    mode: "lines",
    line: { color: marks.colour, width: 1, dash: "2px,3px" },
    hoverinfo: "skip",
  };
  return [...(RULED.includes(marks.kind) ? [rules] : []), ...(rows ? [signs] : [])];
}

function draw({ chart, plot, log }) {
  // Only the wide chart has a lane for each kind of event; the others get the rules alone.
  const kinds = chart.wide ? [...new Set(chart.marks.map((marks) => marks.kind))] : [];
  const top = 1 - (kinds.length * 14) / plot.clientHeight;
  // Only a key's own values can outgrow the margins. Elsewhere, fitting them can redraw without end.
  const automargin = Boolean(chart.own_axis);
  const axis = { gridcolor: GRID, zeroline: false, automargin, ticks: "outside", ticklen: 4, tickcolor: "transparent" };
  const { hover, ...progress } = AXES[view.axis];
  const xaxis = chart.own_axis
    ? { type: chart.own_axis, categoryarray: chart.categories.map(asText), tickformat: "~g", nticks: 6 }
    : { ...progress, range: [...(view.range ?? wholeRange())] };
  const ceiling = log.checked ? null : chart.scale.ceiling;
  const traces = [
    ...chart.marks.flatMap((marks) => markTraces(marks, kinds.indexOf(marks.kind), kinds.length)),
    ...chart.curves.map((curve) => curveTrace(curve, chart)),
    ...(ceiling ? [peakTrace(chart.curves.filter(({ run }) => !view.hidden.has(run)), ceiling)] : []),
  ];
  const layout = {
    margin: { l: 52, r: 20, t: 10, b: 28 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11, color: getComputedStyle(plot.parentElement.firstElementChild).color },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...verticalScale(chart, log.checked), domain: [0, top], uirevision: `${view.axis} ${log.checked}` },
    yaxis2: { domain: [Math.min(top, 0.999), 1], range: [0, kinds.length], visible: false, fixedrange: true },
    yaxis3: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  return Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
}

const redraw = () => overProgress.forEach(draw);

// One zoom holds for all charts over the run's progress.
function followZoom(figure, change) {
  if (!("xaxis.range[0]" in change || "xaxis.autorange" in change)) return;
  view.range = change["xaxis.autorange"] ? null : [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  overProgress.filter((other) => other !== figure || !view.range).forEach(draw);
}

function wireControls() {
  document.querySelector("#axis")?.addEventListener("change", (event) => {
    Object.assign(view, { axis: event.target.value, range: null });
    redraw();
  });
  for (const element of document.querySelectorAll("[data-run]")) {
    const stress = (run) => {
      view.stressed = run;
      requestAnimationFrame(() => view.stressed === run && redraw());
    };
    element.addEventListener("mouseenter", () => stress(element.dataset.run));
    element.addEventListener("mouseleave", () => stress(null));
    element.addEventListener("change", (event) => {
      view.hidden[event.target.checked ? "delete" : "add"](element.dataset.run);
      stress(null);
    });
  }
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => figures.forEach(draw));
}

function wirePlayers() {
  const players = [...document.querySelectorAll("audio")];
  for (const player of players) {
    const picture = player.parentElement.querySelector(".picture");
    player.addEventListener("play", () => players.forEach((other) => other !== player && other.pause()));
    player.addEventListener("timeupdate", () => {
      picture?.lastElementChild.style.setProperty("left", `${(100 * player.currentTime) / player.duration}%`);
    });
    picture?.addEventListener("click", (event) => {
      player.currentTime = ((event.clientX - picture.getBoundingClientRect().left) / picture.clientWidth) * player.duration;
      player.play();
    });
  }
}

async function start() {
  wirePlayers();
  for (const figure of figures) {
    await draw(figure);
    figure.log.addEventListener("change", () => draw(figure));
    if (!figure.chart.own_axis) figure.plot.on("plotly_relayout", (change) => followZoom(figure, change));
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser show the first chart at once
  }
  wireControls();
  document.body.dataset.drawn = "true";
}

start();
