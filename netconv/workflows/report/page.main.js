// Fills the page. A comparison has three views, and the address's fragment chooses one.
const tab = content.other && (["#a", "#b"].includes(location.hash) ? location.hash : "#comparison");
if (tab) {
  document.querySelector(`header a[href="${tab}"]`).setAttribute("aria-current", "page");
  onhashchange = () => location.reload();
}
if (tab === "#comparison") {
  byId("both").hidden = false;
  showHeader(`${content.title} and ${content.other.title}`);
  showComparison();
} else {
  byId("report").hidden = false;
  showHeader(report.title);
  byId("verdicts").append(verdictOf(report));
  showFigures();
  showCosts();
  showExplanations();
  showLayers();
  drawGraph();
  plotErrors();
  plotTimes();
  const wrong = report.verdict.layers.find((layer) => layer.is_unexplained && layer.isolated.problem);
  const slowest = timed.find((layer) => layer.rank === 1);
  const flagged = report.layers.find((layer) => layer.flags.length);
  select((wrong ?? slowest ?? flagged ?? report.layers[0])?.name, { reveal: false });
}
