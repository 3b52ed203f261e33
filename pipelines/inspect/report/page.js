"use strict";
// Names from the data only ever become text nodes and attribute values, never markup.
const data = JSON.parse(document.getElementById("content").textContent);
const COLORS = ["#3b82d6", "#e8863a", "#3aa57c", "#b565c9", "#d1495b", "#8a8f3c", "#40b4c9", "#8b7565"];
const LAYERS = {
  masks: "Masks", boxes2d: "2D boxes", names: "Names", boxes3d: "3D boxes",
  keypoints: "Keypoints", depth: "Depth", normals: "Normals", flow: "Flow",
};
const FIGURES = { ap: "AP", ap50: "AP50", ap75: "AP75", ar: "AR", miou: "mIoU", background_iou: "background IoU", abs_rel: "AbsRel", delta1: "δ1", rmse: "RMSE" };
const FIRST_CLASSES = 25;
const MOST_NAMES = 20;
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter(Boolean));
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (...text) => html("p", { class: "quiet" }, ...text);

function showTotals() {
  document.title = byId("title").textContent = data.title;
  const steps = data.pipeline === null ? "" : ` Before → after the pipeline: ${data.pipeline || "no steps"}.`;
  const against = data.against ? ` Compared with: ${data.totals.at(-1).name}.` : "";
  const leftOut = data.against?.leftOut ? ` ${counted(data.against.leftOut, "damaged part")} of that could not be counted.` : "";
  byId("subtitle").textContent = `A dataset report by gtpipe ${data.version}.${steps}${against}${leftOut}`;
  const joined = (texts) => (data.against ? `${texts.slice(0, -1).join(" → ")} vs ${texts.at(-1)}` : texts.join(" → "));
  const tile = (name, values) => html("div", { class: "card" },
    html("b", {}, joined(values.map((value) => (value === null ? "?" : number(value))))), html("span", { class: "quiet" }, name));
  for (const name of ["captures", "objects", "classes", "empty captures"]) {
    const values = data.totals.map((side) => side[name]);
    if (values.some((value) => value !== null)) byId("totals").append(tile(name, values));
  }
  for (const [split] of data.totals[0].splits) {
    byId("totals").append(tile(`in ${split}`, data.totals.map((side) => new Map(side.splits).get(split) ?? 0)));
  }
}

function showFindings() {
  const { errors, notes, groups, captures, coverage } = data.findings;
  const summary = `${counted(errors, "error")} and ${counted(notes, "note")}, from checking every capture's files and labels.`;
  byId("findings").append(html("p", { class: errors ? "error" : "" }, summary));
  for (const { severity, check, count, examples } of groups) {
    const isShown = data.frames.some((frame) => frame.checks.includes(check));
    byId("findings").append(html("details", { class: "card" },
      html("summary", {}, html("b", { class: severity }, `${severity}: `), `${check} (${number(count)})`),
      html("ul", {}, examples.map(([capture, message]) => html("li", {}, capture && `${capture}: `, message))),
      count > examples.length && quiet("“gtpipe validate --json” lists the rest."),
      isShown && html("button", { click: () => pick("", check) }, "Show in the gallery")));
  }
  const partial = coverage.filter(([, count]) => count < captures);
  const line = ([check, count, needs]) =>
    html("li", {}, `${check}: ${count ? `made on ${number(count)} of ${number(captures)} captures` : "not made"}. It needs ${needs}.`);
  if (partial.length) {
    byId("findings").append(html("details", { id: "coverage" },
      html("summary", { class: "quiet" }, `${partial.length} of ${coverage.length} checks could not be made on every capture`),
      html("ul", {}, partial.map(line))));
  }
}

// Sources of different sizes are compared in percent.
function barTable(labels, series, more = [], inPercent = Boolean(data.against)) {
  const isShare = (each) => inPercent && each.total > 0;
  const length = (each, row) => (isShare(each) ? (100 * each.values[row]) / each.total : each.values[row]);
  const percent = (share) => (share > 0 && share < 0.05 ? "<0.1 %" : `${share.toFixed(share ? 1 : 0)} %`);
  const cell = (each, row) =>
    isShare(each) ? html("td", { title: number(each.values[row]) }, percent(length(each, row))) : html("td", {}, number(each.values[row]));
  const most = Math.max(...series.flatMap((each) => labels.map((_, row) => length(each, row)))) || 1;
  const bar = (value, color) => html("div", { style: `width:${(100 * value) / most}%;min-width:${value && 1}px;background:${color}` });
  // A side keeps its colour in a chart that another side has nothing for.
  const sides = data.totals.map((side) => side.name);
  const colorOf = (each, at) => COLORS[series.every(({ name }) => sides.includes(name)) ? sides.indexOf(each.name) : at];
  const swatch = (color) => series.length > 1 && html("span", { class: "swatch", style: `background:${color}` });
  return html("div", { class: "scrolls" }, html("table", {},
    html("thead", {}, html("tr", {}, html("td", {}), html("td", {}),
      series.map((each, at) => html("th", {}, swatch(colorOf(each, at)), each.name)),
      more.map((each) => html("th", {}, each.name)))),
    html("tbody", {}, labels.map((label, row) => html("tr", {},
      html("th", { scope: "row" }, label),
      html("td", { class: "bars" }, series.map((each, at) => bar(length(each, row), colorOf(each, at)))),
      series.map((each) => cell(each, row)),
      more.map((each) => html("td", { class: each.values[row] ? "" : "error" }, number(each.values[row]))))))));
}

function showClasses() {
  const { labels, series, splits, count, unused, unusedCount } = data.classes;
  const table = barTable(labels, series, splits);
  const rest = [...table.querySelectorAll("tbody tr")].slice(FIRST_CLASSES);
  rest.forEach((row) => (row.hidden = true));
  const showAll = ({ target }) => [...rest, target].forEach((each) => (each.hidden = !each.hidden));
  byId("classes").append(html("div", { class: "card" },
    labels.length ? table : quiet("There are no labelled objects."),
    rest.length && html("button", { click: showAll }, `Show ${number(rest.length)} more`),
    count > labels.length && quiet(`The commonest and the rarest of ${number(count)} classes.`),
    unusedCount && html("details", {},
      html("summary", { class: "quiet" }, `Labels with no object: ${number(unusedCount)}`),
      quiet(unused.join(", "), unusedCount > unused.length && ", …"))));
}

const card = (title, about, body) => html("figure", { class: "card" }, html("h3", {}, title), quiet(about), body);
const chart = ({ title, about, labels, series }, inPercent) => card(title, about, barTable(labels, series, [], inPercent));

function showSection(id, ...parts) {
  filled(byId(id), {}, parts).hidden = document.querySelector(`nav [href="#${id}"]`).hidden = false;
}

function showCharts() {
  const heat = (rows) => {
    const most = Math.max(...rows.flat());
    const cells = rows.flat().map((count) => html("div", { style: `opacity:${count / most}`, title: counted(count, "object") }));
    return html("div", { class: "heat", role: "img", "aria-label": "Where the objects' centres are" }, cells);
  };
  const [drawn, lacking] = [true, false].map((has) => data.histograms.filter((each) => each.series.length > 0 === has));
  byId("charts").append(
    html("div", { class: "charts" },
      drawn.map((each) => chart(each))),
    html("div", { class: "charts" },
      data.positions.map(({ name, rows }) => card(`Positions: ${name}`, "The centres of the 2D boxes, over the frame.", heat(rows)))),
    quiet(lacking.length && `The data has nothing for: ${lacking.map((each) => each.title.toLowerCase()).join(", ")}.`));
}

function showComparison() {
  const colors = data.against.colors.filter((each) => each.series.length);
  showSection("colors", colors.length ? html("div", { class: "charts" }, colors.map((each) => chart(each))) : quiet("There are no images."));
  for (const { name, views } of data.against.samples.filter((each) => each.views.length)) {
    byId("samples").append(html("figure", { class: "card" },
      html("h3", {}, name), html("div", { class: "views" }, views.map((view) => drawView(view, name)))));
  }
}

function showRandomizers() {
  const { problem, charts = [], constant = [], leftOut } = data.randomizers;
  if (!(problem || charts.length || constant.length)) return;
  showSection("randomizers",
    quiet(problem ? `The metrics could not be read. ${problem}` : "The values that the run reported as metrics."),
    html("div", { class: "charts" }, charts.map((each) => chart(each, false))),
    constant.length && html("details", {},
      html("summary", { class: "quiet" }, `Values that never change: ${number(constant.length)}`),
      html("ul", {}, constant.map(([name, value]) => html("li", {}, `${name}: ${value}`)))),
    leftOut && quiet(`${number(leftOut)} more are left out. “Dataset.metadata()” has all.`));
}

const fixed = (value, digits = 3) => (value === null ? "–" : value.toFixed(digits));
const figureName = (name) => FIGURES[name] ?? name.replace("ap_", "AP ").replace("_", " ");
const table = (attributes, headings, rows) => html("div", { class: "scrolls" }, html("table", attributes,
  html("thead", {}, html("tr", {}, headings.map((text) => html("th", {}, text)))),
  html("tbody", {}, rows.map(([name, ...cells]) => html("tr", {}, html("th", { scope: "row", title: [name].flat()[0] }, name),
    cells.map((cell) => (cell instanceof Element ? cell : html("td", {}, cell))))))));

function bucketChart({ title, buckets, leftOut }, metric, items) {
  const most = metric === "abs_rel" ? Math.max(...buckets.map((each) => each.abs_rel_high ?? each.abs_rel)) || 1 : 1;
  const percent = (value) => `${(100 * value) / most}%`;
  const ends = (each, name) => [each[`${name}_low`], each[`${name}_high`]];
  const bar = (each, [low, high]) => html("td", { class: "bars" },
    html("div", { class: "share", style: `width:${percent(each[metric])}` }),
    low !== null && html("div", { class: "interval", style: `left:${percent(low)};width:${percent(high - low)}` }));
  const cell = (each, name) => html("td", { title: ends(each, name).map((end) => fixed(end, 2)).join(" to ") }, fixed(each[name], 2));
  const figures = [metric, "ap"].filter((name) => buckets.some((each) => name in each));
  const about = `Lines are 95 % intervals.${leftOut ? ` These are the worst, and ${number(leftOut)} more are left out.` : ""}`;
  return card(`By ${title}`, about, table({}, ["", "", ...figures.map(figureName), items], buckets.map((each) =>
    [each.bucket, bar(each, ends(each, metric)), ...figures.map((name) => cell(each, name)), number(each[items])])));
}

function confusionMatrix({ labels, rows }, unit) {
  const cells = (counts, own) => {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    const tint = (count, at) => `background:color-mix(in srgb, var(${at === own ? "--accent" : "--error"}) ${(55 * count) / total}%, transparent)`;
    return counts.map((count, at) => html("td", { style: tint(count, at) }, count ? number(count) : ""));
  };
  return card("Confusion of classes", `${unit} by their true class (rows) and their predicted class (columns).`,
    table({ class: "matrix" }, ["", ...labels.map((label) => html("span", { title: label }, label))], rows.map((counts, at) => [labels[at], ...cells(counts, at)])));
}

function showEvaluation() {
  const { summary: { task, captures, objects, predictions, iou, min_score, ...figures }, metric, notes, causes, charts, confusion, worst } = data.evaluation;
  const items = objects === undefined ? "captures" : "objects";
  const counts = [counted(captures, "capture"), objects && counted(objects, "object"), predictions && counted(predictions, "prediction")];
  const found = iou ? ` An object is found at an ${task === "keypoints" ? "OKS" : "IoU"} of ${iou}, by a score from ${fixed(min_score)}.` : "";
  const tile = ([name, value]) => value !== null && html("div", { class: "card" }, html("b", {}, fixed(value)), html("span", { class: "quiet" }, figureName(name)));
  const cause = (each) => [[each.condition, each.alike.length && quiet(`Nearly the same: ${each.alike.join("; ")}`)],
    number(each.count), fixed(each.inside), fixed(each.outside)];
  const sides = ({ backdrop, sides, title }) => sides.map((side) => drawView({ ...backdrop, ...side, images: { ...backdrop.images, ...side.images } }, title));
  showSection("predictions",
    quiet(`Scored ${task}: ${counts.filter(Boolean).join(", ")}.${found} ${notes.join(" ")}`),
    html("div", { class: "figures" }, Object.entries(figures).map(tile)),
    causes.length
      ? card("What best explains the misses", "", table({}, ["", items, figureName(metric), "elsewhere"], causes.map(cause)))
      : html("p", { class: "card" }, "No field explains the misses beyond chance."),
    html("div", { class: "charts" }, charts.map((each) => bucketChart(each, metric, items))),
    confusion && confusionMatrix(confusion, iou ? "Objects" : "Pixels"),
    worst.length && [html("h3", {}, "The worst captures"), quiet(iou && "Green is right, red was missed, and orange is a false prediction.")],
    html("div", { class: "charts worst" }, worst.map((each) => html("figure", { class: "card" },
      html("div", { class: "views" }, sides(each)),
      html("figcaption", { class: "quiet" }, `Row ${number(each.row)}: ${each.title}. ${each.why}.`)))));
}

function drawView(view, title) {
  const caption = view.name && html("div", { class: "quiet" }, view.name);
  if (view.problem) return html("div", {}, caption, html("p", {}, view.problem));
  const [width, height] = view.size;
  const unit = width / 40;
  const layer = (name, shapes) => shapes.length > 0 && svg("g", { class: name, "data-layer": name }, shapes);
  const images = Object.entries(view.images).map(([name, src]) =>
    html("img", { src, class: name, alt: `${name} of ${title}`, ...(name in LAYERS && { "data-layer": name }) }));
  const shapes = svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "font-size": unit },
    layer("boxes3d", view.edges.map(([stroke, d]) => svg("path", { stroke, d }))),
    layer("boxes2d", view.boxes.map(([stroke, name, x, y, w, h]) => svg("g", { "data-class": name },
      svg("rect", { stroke, x, y, width: Math.max(w, 0), height: Math.max(h, 0) }, svg("title", {}, name))))),
    layer("keypoints", view.joints.length ? [svg("path", { d: view.bones }), view.joints.map(([cx, cy, isVisible]) =>
      svg("circle", { cx, cy, r: unit / 5, class: isVisible ? "visible" : "" }))] : []),
    layer("names", view.boxes.slice(0, MOST_NAMES).map(([fill, name, x, y]) =>
      svg("text", { fill, x, y: Math.max(y - unit / 4, unit), "data-class": name }, [...name].slice(0, 16)))));
  return html("div", {}, caption, html("div", { class: "stack", style: `aspect-ratio:${width}/${height}` }, images, shapes));
}

function drawFrame(frame) {
  const enlarge = ({ target }) => {
    target.textContent = figure.classList.toggle("large") ? "Shrink" : "Enlarge";
    figure.scrollIntoView({ block: "nearest" });
  };
  const figure = html("figure", { class: "card", "data-row": frame.row },
    html("div", { class: "views" }, frame.views.map((view) => drawView(view, frame.title))),
    html("figcaption", { class: "quiet" }, `Row ${number(frame.row)}: ${frame.title}`, html("button", { click: enlarge }, "Enlarge")),
    frame.checks.length && html("details", {},
      html("summary", { class: "quiet" }, frame.checks.join(", ")),
      html("ul", {}, frame.findings.map((message) => html("li", {}, message)))));
  return figure;
}

const classesOf = (frame) => frame.views.flatMap((view) => view.classes ?? []);

function refresh() {
  for (const input of byId("layers").elements) {
    for (const each of byId("gallery").querySelectorAll(`[data-layer=${input.name}]`)) each.toggleAttribute("hidden", !input.checked);
  }
  const [name, check] = [byId("by-class").value, byId("by-finding").value];
  const fits = data.frames.map((frame) => (!name || classesOf(frame).includes(name)) && (!check || frame.checks.includes(check)));
  fits.forEach((isShown, at) => (byId("frames").children[at].hidden = !isShown));
  for (const each of byId("frames").querySelectorAll("[data-class]")) {
    each.setAttribute("class", name && (each.dataset.class === name ? "picked" : "other"));
  }
  const all = data.totals[0].captures;
  const choice = data.frames.length < all ? `, chosen from ${number(all)} for their findings, for rare classes, and evenly` : "";
  byId("shown").textContent = `Showing ${number(fits.filter(Boolean).length)} of ${counted(data.frames.length, "capture")}${choice}.`;
}

function pick(name, check) {
  [byId("by-class").value, byId("by-finding").value] = [name, check];
  refresh();
  byId("gallery").scrollIntoView();
}

function showGallery() {
  byId("frames").style.setProperty("--least", data.pipeline === null ? "400px" : "620px");
  byId("frames").append(...data.frames.map(drawFrame));
  for (const [name, text] of Object.entries(LAYERS)) {
    const input = html("input", { type: "checkbox", name });
    input.disabled = !byId("gallery").querySelector(`[data-layer=${name}]`);
    input.checked = !input.disabled && ["masks", "boxes2d", "keypoints"].includes(name);
    byId("layers").append(html("label", {}, input, text));
  }
  const options = (names) => [...new Set(names)].sort().map((value) => html("option", { value }, value));
  byId("by-class").append(...options(data.frames.flatMap(classesOf)));
  byId("by-finding").append(...options(data.frames.flatMap((frame) => frame.checks)));
  byId("controls").addEventListener("change", refresh);
  refresh();
}

showTotals();
if (data.evaluation) showEvaluation();
showFindings();
showClasses();
showCharts();
if (data.against) showComparison();
showRandomizers();
showGallery();
