// The plots of error, time and the roofline.
const COLORS = { line: "#3567d6", time: "#e8710a", fail: "#b42318", accepted: "#b7791f", faint: "#667085" };
const EXACT = 1e-9;  // where an error of 0 is drawn, since a log scale has no place for it
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colors = (items) => items.map((layer) => (layer.flags.length ? COLORS.fail : COLORS.time));
const depth = (_, position) => position + 1;

function series(items, x, y) {
  return {
    x: items.map(x), y: items.map(y), customdata: items.map((each) => each.name),
    hovertext: items.map((each) => escaped(each.name)), hoverinfo: "text+y", showlegend: false,
  };
}

function plot(id, traces, xaxis, yaxis) {
  const axis = ({ title, ...rest }) => ({ title: { text: title, standoff: 4 }, exponentformat: "e", automargin: true, gridcolor: "#eef0f4", zeroline: false, ...rest });
  const font = { size: 11, family: getComputedStyle(document.body).fontFamily, color: COLORS.faint };
  const layout = { xaxis: axis(xaxis), yaxis: axis(yaxis), margin: { t: 8, r: 8, b: 32, l: 44 }, font, hovermode: "closest", paper_bgcolor: "transparent" };
  layout.legend = { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" };
  Plotly.newPlot(id, traces, layout, { responsive: true, displayModeBar: false });
  byId(id).on("plotly_click", ({ points: [point] }) => select(point.customdata));
}

function plotErrors() {
  const { tolerance } = report.verdict, differs = (each) => each.cumulative.problem || each.isolated.problem;
  // Exact layers, such as comparisons, would make the line jump to 0 and back.
  const inexact = report.verdict.layers.filter((each) => differs(each) || each.cumulative.error || each.isolated.error);
  const compared = inexact.length ? inexact : report.verdict.layers;
  if (!compared.length) return byId("errors")?.closest("figure").remove();
  // A mismatch without a figure, such as another shape, is drawn at 1.
  const height = (key) => (each) => Math.max(each[key].error ?? 1, EXACT);
  const size = compared.length > 300 ? 3 : 5;
  const traces = [
    { ...series(compared, depth, height("cumulative")), name: "so far", showlegend: true, mode: "lines", line: { color: COLORS.line, width: 1.5 } },
    { ...series(compared, depth, height("isolated")), name: "alone", showlegend: true, mode: "markers", marker: { color: COLORS.time, size } },
    { x: [0.5, compared.length + 0.5], y: [tolerance, tolerance], name: "tolerance", mode: "lines", hoverinfo: "skip", line: { color: COLORS.fail, dash: "dot", width: 1 } },
  ];
  const wrong = compared.filter((each) => each.is_unexplained && each.isolated.problem);
  if (wrong.length) {
    const marks = series(wrong, (each) => compared.indexOf(each) + 1, height("isolated"));
    traces.push({ ...marks, name: "differs alone", showlegend: true, mode: "markers", marker: { color: COLORS.fail, size: size + 3, symbol: "x" } });
  }
  const highest = compared.reduce((most, each) => Math.max(most, height("cumulative")(each), height("isolated")(each)), Math.max(tolerance, EXACT));
  const powers = [-9, -6, -3, 0, 3, 6], ticks = { tickvals: powers.map((power) => 10 ** power), ticktext: ["0", "1e-6", "1e-3", "1", "1e3", "1e6"] };
  plot("errors", traces, { title: inexact.length ? "layers that are not exact, in order" : "layer", tickformat: ",d", dtick: compared.length < 10 ? 1 : undefined }, { title: "relative error", type: "log", range: [-9.5, Math.log10(highest) + 0.7], ...ticks });
}

function plotTimes() {
  if (!timed.length) return byId("plots").remove();
  if (!report.roofs) byId("roofline").closest("section").remove();  // first, so that the other plot takes its width
  plot("time", [{ type: "bar", ...series(timed, depth, (layer) => layer.device_ms), marker: { color: colors(timed), line: { width: 0 } } }],
    { title: "executed layer" }, { title: "ms" });
  if (report.roofs) plotRoofline();
}

function plotRoofline() {
  byId("roofs-note").append(report.roofs_note);
  const computing = timed.filter((layer) => layer.gflops), { gflops, gigabytes_per_second: bandwidth } = report.roofs;
  const dots = series(computing, (layer) => layer.flops / layer.bytes, (layer) => layer.gflops), ridge = gflops / bandwidth;
  const corners = [Math.min(ridge / 20, ...dots.x), ridge, Math.max(4 * ridge, ...dots.x)];
  const roof = { mode: "lines", x: corners, y: corners.map((x) => Math.min(gflops, x * bandwidth)), line: { color: COLORS.faint }, hoverinfo: "skip", name: "measured roof" };
  const marker = { color: colors(computing), size: computing.map((layer) => 5 + 25 * Math.sqrt(layer.share)) };
  plot("roofline", [roof, { mode: "markers", ...dots, marker }], { title: "FLOPs per byte", type: "log", dtick: 1 }, { title: "GFLOP/s", type: "log", dtick: 1 });
}
