// The graph, one fold at a time.
const { root, nodes } = report.graph;
const parents = new Map([root, ...nodes].flatMap((fold) => (fold.children ?? []).map((number) => [nodes[number], fold])));
const nodeOfLayer = new Map(nodes.flatMap((node) => node.members.map((name) => [name, node])));
const boxes = new Map();
let openFold = root;

const foldLabel = (fold) => (fold === root ? "model" : fold.label + (fold.repeats > 1 ? ` ×${fold.repeats}` : ""));

function boxOf(node, place) {
  const { ms, flops, bytes, layers: count } = node.totals, share = ms / report.totals.ms;
  const line = (left, right) => make("span", { class: "line" }, clipped(left), right && make("span", {}, right));
  const title = make("span", { class: "line title" }, nameOf(node.label), node.repeats > 1 && make("span", { class: "repeats" }, `×${node.repeats}`));
  const lines = node.kind === "input" ? [] : node.children
    ? [line(joined(node.operators, count && counted(count, "layer")), millis(ms)), line(joined(scaled(flops, "FLOP"), scaled(bytes, "B")), percent(share))]
    : [line(node.operators, millis(ms))];
  const kinds = ["node", node.kind, node.children && "fold", node.is_hidden && "shapes"].filter(Boolean).join(" ");
  const style = `left: ${place.x - place.width / 2}px; top: ${place.y - place.height / 2}px; width: ${place.width}px; height: ${place.height}px`;
  const box = make("div", { class: kinds, style }, title, lines, bar(share));
  boxes.set(node, box);
  return !node.members.length && !node.children ? box : onActivate(box, () => {
    if (node.members.length) select(node.label);
    if (node.children) drawGraph(node);
  });
}

function edgesOf(view, margin) {
  const arrow = make("marker", { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6, orient: "auto" }, make("path", { d: "M0,0 L6,3 L0,6" }));
  return make("svg", { width: view.width, height: view.height }, arrow, view.edges.map((edge) => {
    const [from, to] = [edge.from, edge.to].map((end) => [view.nodes[end].x + view.nodes[end].width / 2, view.nodes[end].y]);
    const points = edge.points.length ? edge.points : [from, [from[0] + margin, from[1]], [to[0] + margin, to[1]], to];
    const kind = ["edge", edge.in_place && "in-place", !edge.points.length && "long"].filter(Boolean).join(" ");
    return make("path", { class: kind, d: `M${points[0]} C${points.slice(1).join(" ")}`, "marker-end": "url(#arrow)" });
  }));
}

function drawGraph(fold = openFold) {
  openFold = fold;
  const steps = [];
  for (let each = fold; each; each = parents.get(each)) steps.unshift(each);
  byId("path").replaceChildren(...steps.map((step) => onActivate(make("span", { role: "button" }, nameOf(foldLabel(step))), () => drawGraph(step))));
  boxes.clear();
  const view = (byId("shapes").checked && fold.full_view) || fold.view, pane = byId("graph");
  if (!view) return pane.replaceChildren(make("p", { class: "faint" }, "There is no graph to show."));
  const margin = view.edges.some((edge) => !edge.points.length) ? 60 : 10;
  const zoom = Math.max(0.7, Math.min(1, (pane.clientWidth - 16) / (view.width + 2 * margin)));
  const style = `width: ${view.width}px; height: ${view.height}px; border-width: 10px ${margin}px; zoom: ${zoom}`;
  pane.replaceChildren(make("div", { class: "canvas", style }, edgesOf(view, margin), view.nodes.map((place) => boxOf(nodes[place.number], place))));
  const onTop = view.nodes.filter((place) => place.y * zoom < pane.clientHeight).map((place) => place.x).sort((a, b) => a - b);
  pane.scrollTo(zoom * ((onTop[onTop.length >> 1] ?? 0) + margin) - pane.clientWidth / 2, 0);
}

// Marks a layer's box. With `reveal`, it first opens the fold that holds the box.
function markInGraph(layer, reveal) {
  const node = nodeOfLayer.get(layer.name) ?? nodeOfLayer.get(layer.absorbed_by);
  if (node?.is_hidden && reveal && !byId("shapes").checked) byId("shapes").click();
  if (node && reveal && !boxes.has(node)) drawGraph(parents.get(node));
  boxes.get(node)?.classList.add("selected");
  if (reveal && boxes.has(node)) scrollPane(byId("graph"), boxes.get(node));
}

function openModule(name) {
  const slowest = timed.filter((layer) => layer.module === name).sort((a, b) => a.rank - b.rank)[0];
  const fold = nodes.find((node) => node.children && node.label === name);
  if (slowest) select(slowest.name);
  if (fold || !slowest) drawGraph(fold ?? root);
}
