// The data, and the pieces that all parts of the page use.
// Names are the user's text. The page gets them only as text nodes, and Plotly gets them with markup escaped.
const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const report = (location.hash === "#b" && content.other) || content;
const layers = new Map(report.layers.map((layer) => [layer.name, layer]));
const timed = report.layers.filter((layer) => layer.rank);

const digits = (value) => value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const millis = (value) => (!value ? "" : `${value < 0.001 ? "<0.001" : value < 1 ? value.toFixed(3) : digits(value)} ms`);
const percent = (value) => (value ? `${(100 * value).toFixed(value < 0.1 ? 1 : 0)}%` : "");
const errorText = (value) => (value === null ? "" : value >= 0.01 ? value.toPrecision(2) : value ? value.toExponential(1) : "0");
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function scaled(value, unit) {
  const power = Math.min(4, Math.floor(Math.log10(value) / 3));
  return !value ? "" : power ? `${digits(value / 1000 ** power)} ${" kMGT"[power]}${unit}` : `${value} ${unit}`;
}

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "marker", "path"].includes(tag);
  const element = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

// Exporters' names differ at their ends, so a long one loses its start.
const nameOf = (text) => make("span", { class: "name", title: text }, make("bdi", {}, text));
const clipped = (text) => make("span", { class: "clipped", title: text }, text);
const bar = (share, kind = "") => make("span", { class: `bar ${kind}`, style: `width: ${100 * Math.min(1, share || 0)}%` });

function onActivate(element, action) {
  element.tabIndex = 0;
  element.onclick = action;
  element.onkeydown = (event) => event.key === "Enter" && action();
  return element;
}

// Returns a table, and each item's row. A column has a `title`, and a function `cell` that gives an item's content.
// Without a `width`, it takes the space that is left. With a function `key`, a click on its title sorts by that.
function tableOf(columns, items, action) {
  const kind = (column) => ({ class: column.isNumber ? "number" : "" });
  const rows = new Map(items.map((item) => [item, make("tr", {}, columns.map((column) => make("td", kind(column), column.cell(item))))]));
  if (action) for (const [item, row] of rows) onActivate(row, () => action(item));
  const body = make("tbody", {}, [...rows.values()]);
  const headings = columns.map((column) => {
    const heading = make("th", { ...kind(column), style: column.width ? `width: ${column.width}` : "" }, column.title);
    const order = (a, b) => (column.key(a) < column.key(b)) - (column.key(a) > column.key(b));
    return column.key ? onActivate(heading, () => [...items].sort(order).forEach((item) => body.append(rows.get(item)))) : heading;
  });
  return [make("table", {}, make("thead", {}, make("tr", {}, headings)), body), rows];
}

// Scrolls a pane to one of its elements, and leaves the page where it is.
function scrollPane(pane, element) {
  const [outer, inner] = [pane, element].map((each) => each.getBoundingClientRect());
  if (inner.top < outer.top + 30 || inner.bottom > outer.bottom) pane.scrollTop += inner.top - outer.top - outer.height / 3;
  if (inner.left < outer.left || inner.right > outer.right) pane.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
}
