// The table of all layers, and the details of the selected one.
const layerRows = new Map();
const flagText = (flag) => `${flag.kind}: ${flag.reason}`;

function showLayers() {
  const positions = new Map(report.layers.map((layer, position) => [layer, position]));
  const columns = [
    { title: "layer", cell: (layer) => nameOf(layer.name), key: (layer) => -positions.get(layer) },
    { title: "type", width: "13%", cell: (layer) => clipped(layer.operator), key: (layer) => layer.operator },
    { title: "kernel", width: "21%", cell: (layer) => clipped(layer.kernel || layer.status), key: (layer) => layer.kernel },
    { title: "time", width: "76px", isNumber: true, cell: (layer) => millis(layer.device_ms), key: (layer) => layer.device_ms },
  ];
  if (timed.some((layer) => layer.roof_share)) {
    columns.push({ title: "of peak", width: "56px", isNumber: true, cell: (layer) => (layer.roof_share > 1 ? ">100%" : percent(layer.roof_share)), key: (layer) => layer.roof_share });
  }
  const slowestFirst = [...report.layers].sort((a, b) => b.device_ms - a.device_ms);
  const [table, rows] = tableOf(columns, slowestFirst, (layer) => select(layer.name));
  for (const [layer, row] of rows) {
    row.className = layer.flags.length ? "flag" : layer.rank ? "" : "absorbed";
    row.title = layer.flags.map(flagText).join("\n");
    layerRows.set(layer, row);
  }
  byId("table").append(table);
  byId("search").oninput = filterLayers;
  for (const kind of ["shapes", "unused"]) {
    const count = report.layers.filter((layer) => layer.hidden === kind).length;
    byId(kind).nextElementSibling.append(`(${whole(count)})`);
    byId(kind).parentElement.hidden = !count;
    byId(kind).onchange = () => { filterLayers(); drawGraph(); };
  }
  filterLayers();
}

// A search finds hidden layers too.
function filterLayers() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [layer, row] of layerRows) {
    const passes = layer.decisions.map((each) => `${each.pass} ${each.outcome}`), flags = layer.flags.map((flag) => flag.kind);
    const text = [layer.name, layer.module, layer.type, layer.operator, layer.kernel, layer.status, ...passes, ...flags].join(" ").toLowerCase();
    row.hidden = words.length ? !words.every((word) => text.includes(word)) : Boolean(layer.hidden) && !byId(layer.hidden).checked;
  }
  byId("count").textContent = `${whole([...layerRows.values()].filter((row) => !row.hidden).length)} of ${whole(layerRows.size)}`;
}

const showExplorer = () => byId("explorer").scrollIntoView({ block: "nearest" });

function search(text) {
  byId("search").value = text;
  filterLayers();
}

function select(name, { reveal = true } = {}) {
  const layer = layers.get(name);
  if (!layer) return;
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  if (reveal) showExplorer();
  markInGraph(layer, reveal);
  const row = layerRows.get(layer);
  row.classList.add("selected");
  if (reveal && !row.hidden) scrollPane(byId("table"), row);
  byId("details").replaceChildren(...describe(layer));
}

function* describe(layer) {
  yield make("h2", {}, layer.name);
  yield make("p", { class: "faint" }, joined(layer.type, layer.status, layer.reason));
  if (layer.rank) {
    const items = layer.global_size ? `, ${layer.global_size.join("×")} work-items in groups of ${layer.local_size.join("×")}` : "";
    yield make("p", {}, joined(millis(layer.device_ms), percent(layer.share), `rank ${layer.rank} of ${timed.length}`));
    yield make("p", {}, joined(layer.gflops && `${layer.gflops.toFixed(1)} GFLOP/s`, layer.bytes && `${layer.gigabytes_per_second.toFixed(1)} GB/s`));
    yield make("p", {}, layer.kernel + items);
  }
  if (layer.weights) yield make("p", {}, `It reads ${scaled(layer.weights, "B")} of weights.`);
  for (const flag of layer.flags) yield make("p", { class: "flag" }, flagText(flag));
  const errors = report.verdict.layers.find((each) => each.name === (layer.absorbed_by ?? layer.name));
  if (errors) {
    const { isolated, cumulative } = errors, problem = isolated.problem || cumulative.problem;
    const figures = `Relative error: ${errorText(isolated.error) || "n/a"} alone, ${errorText(cumulative.error) || "n/a"} so far`;
    yield make("p", { class: errors.is_unexplained ? "flag" : "" }, problem ? `${figures}: ${problem}.` : `${figures}.`);
  }
  const fused = nodeOfLayer.get(layer.name)?.members.filter((name) => name !== layer.name) ?? [];
  if (fused.length) {
    yield make("h3", {}, "Fused with");
    for (const name of fused) yield onActivate(make("p", { class: "link" }, nameOf(name)), () => select(name));
  }
  if (layer.leave_alone) {
    yield make("h3", {}, "To leave it as the source has it");
    yield make("code", {}, layer.leave_alone);
  }
  for (const decision of layer.decisions) {
    yield make("h3", {}, `${decision.pass}: ${decision.outcome}`);
    if (decision.reason) yield make("p", { class: "faint" }, decision.reason);
    if (decision.flag) yield make("code", {}, decision.flag);
  }
}
