// Names are the user's text. They reach the page as text nodes only, and Plotly with its markup escaped.
"use strict";
const content = JSON.parse(document.getElementById("content").textContent);
const layers = new Map(content.layers.map((layer) => [layer.name, layer]));
const timed = content.layers.filter((layer) => layer.rank);
const rows = new Map(), boxes = new Map();
const byId = (id) => document.getElementById(id);
const fixed = (value, digits) => (value ? value.toFixed(digits) : "");
const percent = (value) => (value ? `${(100 * value).toFixed(1)}%` : "");
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "g", "rect", "path", "text", "title"].includes(tag);
  const element = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function select(name, { reveal = true } = {}) {
  const layer = layers.get(name);
  if (!layer) return;
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  for (const element of [rows.get(name), boxes.get(name) ?? boxes.get(layer.absorbed_by)]) {
    element?.classList.add("selected");
    if (reveal) element?.scrollIntoView({ block: "nearest", inline: element.tagName === "TR" ? "start" : "nearest" });
  }
  byId("details").replaceChildren(...describe(layer));
}

function* describe(layer) {
  yield make("h2", {}, layer.name);
  yield make("p", { class: "faint" }, [layer.type, layer.status, layer.reason].filter(Boolean).join(" · "));
  if (layer.rank) {
    const items = layer.global_size ? `, ${layer.global_size.join("×")} work-items in groups of ${layer.local_size.join("×")}` : "";
    yield make("p", {}, layer.kernel + items);
    const rates = [layer.gflops && `${layer.gflops.toFixed(1)} GFLOP/s`, layer.bytes && `${layer.gigabytes_per_second.toFixed(1)} GB/s`];
    yield make("p", {}, [`${layer.device_ms.toFixed(3)} ms`, `rank ${layer.rank} of ${timed.length}`, ...rates].filter(Boolean).join(", "));
  }
  for (const flag of layer.flags) yield make("p", { class: "flag" }, `${flag.kind}: ${flag.reason}`);
  const error = content.errors.find((each) => each.name === (layer.absorbed_by ?? layer.name));
  if (error) {
    const figures = `Error: ${error.isolated?.toExponential(1) ?? "n/a"} alone, ${error.cumulative?.toExponential(1) ?? "n/a"} so far.`;
    yield make("p", { class: error.problem ? "flag" : "" }, `${figures} ${error.problem}`);
  }
  if (layer.leave_alone) {
    yield make("h3", {}, "To leave it as the source has it");
    yield make("code", {}, layer.leave_alone);
  }
  for (const decision of layer.decisions) {
    yield make("h3", {}, `${decision.pass}: ${decision.outcome}`);
    yield make("p", { class: "faint" }, [decision.layers.join(", "), decision.reason].filter(Boolean).join(": "));
    if (decision.flag) yield make("code", {}, decision.flag);
  }
}

function drawGraph() {
  const { nodes, edges, width, height, line_height: line } = content.graph;
  const margin = edges.some((edge) => !edge.points.length) ? 60 : 4;
  const svg = make("svg", { width: width + 2 * margin, height: height + 8, viewBox: `${-margin} -4 ${width + 2 * margin} ${height + 8}` });
  for (const edge of edges) {
    const [from, to] = [nodes[edge.from], nodes[edge.to]].map((node) => [node.x + node.width / 2, node.y]);
    const points = edge.points.length ? edge.points : [from, [from[0] + margin, from[1]], [to[0] + margin, to[1]], to];
    const kind = ["edge", edge.in_place && "in-place", !edge.points.length && "long"].filter(Boolean).join(" ");
    svg.append(make("path", { class: kind, d: `M${points[0]} C${points.slice(1).join(" ")}` }));
  }
  const slowest = timed.reduce((most, layer) => Math.max(most, layer.device_ms), 1e-9);
  for (const node of nodes) {
    const corner = `translate(${node.x - node.width / 2} ${node.y - node.height / 2})`;
    const box = make("g", { class: `node ${node.kind}`, transform: corner }, make("rect", { class: "box", width: node.width, height: node.height, rx: 5 }));
    node.members.forEach((name, position) => {
      // Exporters' names differ at their ends.
      const label = name.length > 30 ? `…${name.slice(-29)}` : name;
      const text = make("text", { x: 8, y: line * (position + 1) }, label, make("title", {}, name));
      text.onclick = (event) => { event.stopPropagation(); select(name); };
      box.append(text);
      if (node.kind !== "input") boxes.set(name, box);
    });
    const milliseconds = node.members.reduce((sum, name) => sum + (layers.get(name)?.device_ms ?? 0), 0);
    box.append(make("rect", { class: "time", x: 4, y: node.height - 5, height: 3, width: (node.width - 8) * Math.min(1, milliseconds / slowest) }));
    box.onclick = () => select(node.members[0]);
    svg.append(box);
  }
  byId("graph").append(svg);
  byId("graph").scrollLeft = (nodes[0]?.x ?? 0) + margin - byId("graph").clientWidth / 2;
}

function fillTable() {
  const passes = (layer) => layer.decisions.map((each) => each.pass + (each.outcome === "applied" ? "" : ` (${each.outcome})`));
  // A title, a cell's text, and for numbers the key to sort by.
  const columns = [
    ["layer", (layer) => layer.name],
    ["type", (layer) => layer.type],
    ["kernel or status", (layer) => layer.kernel || layer.status],
    ["ms", (layer) => fixed(layer.device_ms, 3), "device_ms"],
    ["share", (layer) => percent(layer.share), "share"],
    ["decisions", (layer) => [...new Set(passes(layer))].join(", ")],
    ["flags", (layer) => layer.flags.map((flag) => flag.kind).join(", ")],
    ["of peak", (layer) => (layer.roof_share > 1 ? ">100%" : percent(layer.roof_share)), "roof_share"],
  ];
  const body = document.querySelector("tbody"), searched = new Map();
  for (const layer of content.layers) {
    const cells = columns.map(([title, text, key]) => make("td", { class: key ? "number" : "" }, text(layer)));
    const row = make("tr", { class: layer.flags.length ? "flag" : layer.rank ? "" : "absorbed", tabindex: 0 }, ...cells);
    row.onclick = row.onfocus = () => select(layer.name);
    rows.set(layer.name, row);
    searched.set(row, cells.map((cell) => cell.textContent).join(" ").toLowerCase());
    body.append(row);
  }
  for (const [title, text, key] of columns) {
    const heading = make("th", { class: key ? "number" : "", title: title === "layer" ? "Model order" : "Sort" }, title);
    const order = key ? (a, b) => b[key] - a[key] : title === "layer" ? () => 0 : (a, b) => text(b).localeCompare(text(a));
    heading.onclick = () => [...content.layers].sort(order).forEach((layer) => body.append(rows.get(layer.name)));
    document.querySelector("thead tr").append(heading);
  }
  byId("search").oninput = () => {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    for (const [row, text] of searched) row.hidden = !words.every((word) => text.includes(word));
    byId("count").textContent = `${[...rows.values()].filter((row) => !row.hidden).length} of ${rows.size}`;
  };
  byId("search").oninput();
}

function plot(id, traces, xaxis, yaxis) {
  const axis = ({ title, ...rest }) => ({ title: { text: title, standoff: 4 }, exponentformat: "power", automargin: true, ...rest });
  const layout = { xaxis: axis(xaxis), yaxis: axis(yaxis), margin: { t: 8, r: 8, b: 36, l: 44 }, font: { size: 11 }, hovermode: "closest" };
  layout.legend = { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" };
  Plotly.newPlot(id, traces, layout, { responsive: true, displayModeBar: false });
  byId(id).on("plotly_click", ({ points: [point] }) => select(point.customdata));
}

function drawPlots() {
  const series = (items, x, y) => ({
    x: items.map(x), y: items.map(y), customdata: items.map((each) => each.name),
    hovertext: items.map((each) => escaped(each.name)), hoverinfo: "text+y", showlegend: false,
  });
  const depth = (_, position) => position + 1, colors = (items) => items.map((layer) => (layer.flags.length ? "#b42318" : "#e8710a"));
  plot("time", [{ type: "bar", ...series(timed, depth, (layer) => layer.device_ms), marker: { color: colors(timed), line: { width: 0 } } }],
    { title: "executed layer" }, { title: "ms" });

  if (!content.roofs) return;
  const computing = timed.filter((layer) => layer.gflops), { gflops, gigabytes_per_second: bandwidth } = content.roofs;
  const dots = series(computing, (layer) => layer.flops / layer.bytes, (layer) => layer.gflops), ridge = gflops / bandwidth;
  const corners = [Math.min(ridge / 4, ...dots.x), ridge, Math.max(4 * ridge, ...dots.x)];
  const roof = { mode: "lines", x: corners, y: corners.map((x) => Math.min(gflops, x * bandwidth)), line: { color: "#667085" }, hoverinfo: "skip", name: "measured roof" };
  const marker = { color: colors(computing), size: computing.map((layer) => 5 + 25 * Math.sqrt(layer.share)) };
  plot("roofline", [roof, { mode: "markers", ...dots, marker }], { title: "FLOPs per byte", type: "log", dtick: 1 }, { title: "GFLOP/s", type: "log", dtick: 1 });

  if (!content.errors.length) return;
  // An exact result has no place on a log scale, so it is drawn at 1e-9.
  const curve = (key, mode, color) => ({ ...series(content.errors, depth, (each) => each[key] === null ? null : Math.max(each[key], 1e-9)), mode, name: key, showlegend: true, line: { color }, marker: { color, size: 5 } });
  const limit = { mode: "lines", name: "tolerance", x: [1, content.errors.length], y: [content.tolerance, content.tolerance], line: { color: "#b42318", dash: "dot", width: 1 } };
  plot("errors", [curve("cumulative", "lines", "#3567d6"), curve("isolated", "markers", "#e8710a"), limit], { title: "layer" }, { title: "relative error", type: "log", dtick: 1 });
}

const shapes = Object.entries(content.shapes).map(([name, shape]) => `${name} ${shape.join("×")}`);
const total = timed.reduce((sum, layer) => sum + layer.device_ms, 0);
byId("summary").textContent = content.summary ?? [content.device, content.precision, ...shapes, `${timed.length} of ${layers.size} layers executed`, `${total.toFixed(2)} ms on the device`].filter(Boolean).join(" · ");
drawGraph();
fillTable();
if (content.device) drawPlots();
select((timed.find((layer) => layer.rank === 1) ?? content.layers[0])?.name, { reveal: false });
