// Two conversions side by side. The first is A, and the second is B.
const SAME = 0.05;  // a smaller change gets no colour

function changeOf(a, b) {
  if (!a || !b) return "";
  const change = b / a - 1, kind = Math.abs(change) < SAME ? "faint" : change < 0 ? "less" : "more";
  const rounded = Math.round(100 * Math.abs(change));
  return make("span", { class: kind }, change >= 1 ? `×${(b / a).toFixed(1)}` : rounded ? `${change < 0 ? "−" : "+"}${rounded}%` : "0%");
}

function pairedColumns() {
  const pair = (title, width, key, text) => ["A", "B"].map((side, number) => ({
    title: `${title} ${side}`, width, isNumber: true, cell: (item) => text(item.figures[number][key]), key: (item) => item.figures[number][key] ?? -1,
  }));
  const change = { title: "change", width: "62px", isNumber: true, cell: ({ figures: [a, b] }) => changeOf(a.ms, b.ms), key: ({ figures: [a, b] }) => Math.abs(b.ms - a.ms) };
  return [...pair("time", "78px", "ms", millis), change, ...pair("weights", "80px", "bytes", (bytes) => scaled(bytes, "B")), ...pair("error", "64px", "error", errorText)];
}

function showTotals(sides) {
  const figures = [
    ["Time for a run", (side) => side.run_ms, millis],
    ["Time in kernels, timed one by one", (side) => side.totals.ms, millis],
    ["Weights", (side) => side.totals.bytes, (bytes) => scaled(bytes, "B")],
    ["Layers that launch a kernel", (side) => side.layers.filter((layer) => layer.rank).length, whole],
    ["Largest error of the outputs", (side) => side.verdict.error, errorText],
  ];
  const columns = [
    { title: "", cell: ([title]) => title },
    ...sides.map((side, number) => ({ title: "AB"[number], width: "90px", isNumber: true, cell: ([, value, text]) => text(value(side)) })),
    { title: "change", width: "70px", isNumber: true, cell: ([, value, text]) => text !== errorText && changeOf(...sides.map(value)) },
  ];
  if (sides.some((side) => side.is_noisy)) byId("both-totals").append(" ", make("span", { class: "warning" }, "The times are noisy."));
  byId("both-totals").append(tableOf(columns, figures)[0]);
}

function showComparison() {
  const { options, passes, modules, layers: parts } = content.comparison, sides = [content, content.other];
  byId("verdicts").append(...sides.map((side, number) => verdictOf(side, `${"AB"[number]}: ${side.title}`)));
  showTotals(sides);

  const slowestFirst = (items) => [...items].sort((a, b) => Math.max(...b.figures.map((each) => each.ms)) - Math.max(...a.figures.map((each) => each.ms)));
  const differences = ({ decisions, kernels: [a, b] }) => joined(
    ...decisions.map(([pass, first, second]) => (first && second ? `${pass}: ${first} in A, ${second} in B` : `${pass}: ${first || second} in ${first ? "A" : "B"}`)),
    a !== b && `${a || "no kernel"} → ${b || "no kernel"}`);
  const name = (part) => make("span", { class: "line" }, nameOf(part.name), part.with.length && make("span", { class: "faint", title: part.with.join("\n") }, `+${part.with.length}`));
  const [table, rows] = tableOf([{ title: "layer", cell: name }, ...pairedColumns(), { title: "what differs", width: "27%", cell: (part) => clipped(differences(part)) }], slowestFirst(parts));
  byId("both-layers").lastChild.append(table);

  const restrict = (label, names) => {
    const wanted = new Set(names);
    for (const [part, row] of rows) row.hidden = Boolean(label) && ![part.name, ...part.with].some((each) => wanted.has(each));
    byId("both-filter").replaceChildren(...(label
      ? [`Only ${label}. `, onActivate(make("span", { class: "link" }, "Show all"), () => restrict())]
      : ["Layers that share a kernel in either conversion have one row. Each error is measured on the reference's inputs."]));
  };
  restrict();

  const valueText = (value) => (value === null ? "default" : [value].flat().map((each) => (typeof each === "object" ? JSON.stringify(each) : each)).join(", "));
  const decisions = [
    ...options.map((option) => ({ label: `--${option.name.replaceAll("_", "-")}`, pair: option.values.map(valueText) })),
    ...passes.map((each) => ({ label: each.pass, pair: each.outcomes.map((outcome) => outcome || "–"), layers: each.layers })),
  ];
  const columns = [
    { title: "", cell: (each) => clipped(each.label) },
    ...["A", "B"].map((side, number) => ({ title: side, width: "25%", cell: (each) => clipped(each.pair[number]) })),
    { title: "layers", width: "56px", isNumber: true, cell: (each) => each.layers && whole(each.layers.length) },
  ];
  byId("both-decisions").append(decisions.length
    ? make("div", {}, tableOf(columns, decisions, (each) => restrict(each.layers && each.label, each.layers))[0])
    : make("p", { class: "faint" }, "Both were converted with the same options and decisions."));

  if (!modules.length) return byId("both-modules").remove();
  const slowest = Math.max(...modules.flatMap((module) => module.figures.map((each) => each.ms)));
  const bars = { title: "time of A and of B", width: "27%", cell: ({ figures: [a, b] }) => [bar(a.ms / slowest, "a"), bar(b.ms / slowest, "b")] };
  const open = (module) => { restrict(module.label, module.layers); byId("both-layers").scrollIntoView({ block: "nearest" }); };
  byId("both-modules").append(tableOf([{ title: "module", cell: (module) => nameOf(module.label) }, ...pairedColumns(), bars], slowestFirst(modules), open)[0]);
}
