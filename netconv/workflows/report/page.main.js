// Fills the page. A comparison holds three, which the address chooses between.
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
  select((timed.find((layer) => layer.rank === 1) ?? report.layers.find((layer) => layer.flags.length) ?? report.layers[0])?.name, { reveal: false });
}
