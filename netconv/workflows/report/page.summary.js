// The first screen: the verdict, the totals, and where the time goes.
const SUMMARY_ROWS = 8;
const BADGES = { pass: "PASS", explained: "PASS", "by-layer": "PASS by layer", fail: "FAIL", unchecked: "NOT CHECKED" };

function showHeader(title) {
  const withShape = (name) => `${name} ${report.shapes[name].join("×")}`;
  const abridged = (texts) => (texts.length > 3 ? [...texts.slice(0, 2), `${texts.length - 2} more inputs`] : texts);
  const shapes = Object.keys(report.shapes).map(withShape);
  byId("title").append(clipped(title));
  byId("conditions").append(clipped(joined(report.device, report.precision, ...abridged(shapes))));
  byId("conditions").firstChild.title = joined(report.device, report.precision, ...shapes);
  if (!content.guessed?.length) return;
  byId("guess").hidden = false;
  byId("guess").append(make("strong", {}, "The input size was guessed: "), abridged(content.guessed.map(withShape)).join(", "),
    ". The times and the verdict hold for that size. Give yours with --input-shape or --input.");
}

function verdictOf({ verdict }, label) {
  const place = label ? "in this model's own report" : "beside the curve";
  const isExplained = ["explained", "by-layer"].includes(verdict.status);
  const detail = isExplained ? `${verdict.detail} What was accepted is explained ${place}.` : verdict.detail;
  const words = make("div", {}, label && make("p", { class: "label" }, clipped(label)),
    make("p", { class: "headline" }, verdict.headline), make("p", { class: "detail", title: detail }, detail));
  return make("section", { class: `verdict ${verdict.status}` }, make("strong", {}, BADGES[verdict.status]), words);
}

function showFigures() {
  const { run_ms: run, totals } = report;
  const figure = (value, caption, id) => value && make("p", id ? { id } : {}, make("strong", {}, value), caption);
  const time = run ? figure(millis(run), "for a run", "total") : figure(millis(totals.ms), "in kernels", "total");
  byId("figures").append(...[
    time,
    run && figure(millis(totals.ms), "in kernels, timed one by one"),
    figure(scaled(totals.flops, "FLOP"), ""),
    figure(scaled(totals.bytes, "B"), "of weights"),
    timed.length ? figure(whole(timed.length), `of ${counted(layers.size, "layer")} launch a kernel`) : figure(counted(layers.size, "layer"), ""),
    report.is_noisy && make("p", { class: "warning" }, "The times are noisy."),
  ].filter(Boolean));
}

function costTable(items, columns, time, action) {
  const slowest = items.filter(time).sort((a, b) => time(b) - time(a)).slice(0, SUMMARY_ROWS);
  const share = (item) => time(item) / report.totals.ms;
  const times = [
    { title: "time", width: "76px", isNumber: true, cell: (item) => millis(time(item)) },
    { title: "share", width: "50px", isNumber: true, cell: (item) => percent(share(item)) },
    { title: "", width: "76px", cell: (item) => bar(time(item) / time(slowest[0])) },
  ];
  return tableOf([...columns, ...times], slowest, (item) => { action(item); showExplorer(); })[0];
}

function showCosts() {
  if (!timed.length) return byId("costs").remove();
  const columns = [{ title: "layer", cell: (layer) => nameOf(layer.name) }, { title: "type", width: "18%", cell: (layer) => clipped(layer.operator) }];
  byId("slowest").append(costTable(timed, columns, (layer) => layer.device_ms, (layer) => select(layer.name)));
  const groupings = [["module", report.modules, (module) => openModule(module.name)], ["operator", report.operators, (operator) => search(operator.label)]];
  for (const [title, items, action] of groupings.filter(([, items]) => items.length)) {
    const table = costTable(items, [{ title, cell: (item) => nameOf(item.label) }], (item) => item.ms, action);
    const button = onActivate(make("span", { role: "button" }, title), () => {
      for (const each of byId("groupings").children) each.setAttribute("aria-current", each === button);
      for (const each of byId("groups").querySelectorAll("table")) each.hidden = each !== table;
    });
    byId("groupings").append(button);
    byId("groups").append(table);
  }
  byId("groupings").firstChild.click();
}

function showExplanations() {
  const { status, detail, explanations, notes, outputs } = report.verdict;
  if (!outputs.length) return byId("accuracy").remove();
  const group = (title, kind, texts) => (texts.length ? [make("h3", {}, title), ...texts.map((text) => make("p", { class: kind }, text))] : []);
  const columns = [
    { title: "output", width: "36%", cell: (output) => nameOf(output.name) },
    { title: "error", width: "60px", isNumber: true, cell: (output) => errorText(output.error) },
    { title: "result", cell: (output) => clipped(output.problem || "agrees") },
  ];
  const worstFirst = [...outputs].sort((a, b) => Boolean(b.problem) - Boolean(a.problem) || b.error - a.error);
  byId("explanations").append(
    ...group("What fails", "failure", status === "fail" ? [detail] : []),
    ...group("What was accepted", "accepted", explanations.map((each) => each.text)),
    ...group("Nothing had to be accepted", "", status === "pass" ? ["Every output and every compared layer is within the tolerance."] : []),
    ...notes.map((text) => make("p", { class: "faint" }, text)),
    tableOf(columns, worstFirst)[0],
  );
}
