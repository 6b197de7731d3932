"use strict";
// Text from the model only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [graph, scene, overview, search] = ["graph", "scene", "overview", "search"].map(byId);
const view = { x: 0, y: 0, scale: 1 };
let drawing, hits = [], hitIndex = -1;

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(graph.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const head = (text, room) => (text.length > room ? text.slice(0, room - 1) + "…" : text);
const tail = (text, room) => (text.length > room ? "…" + text.slice(text.length - room + 1) : text);
const count = (number) => number.toLocaleString("en-US");
const place = ({ file, line }) => (file ? `${file}:${line}` : "");

function bytes(size) {
  const power = clamp(Math.floor(Math.log2(size) / 10), 0, 3);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${" KMG"[power]}iB` : `${size} B`;
}

// The graph

function draw(next) {
  if (drawing === next) return;
  drawing = next;
  byId("drawings").selectedIndex = data.drawings.indexOf(next);
  const [width, height] = drawing.box;
  drawing.paths = drawing.edges.map(([, , [start, ...rest]]) =>
    svg("path", { class: "edge", d: `M${start}C${rest.join(" ")}` }));
  // An edge that was too long to route is shown as a stub.
  const routed = new Set(drawing.edges.map(([from, to]) => `${from} ${to}`));
  const stubs = drawing.boxes
    .filter((box, to) => box.reads.some((from) => !routed.has(`${from} ${to}`)))
    .map(({ at: [x, y] }) => svg("path", { class: "edge far", d: `M${x + 70},${y - height / 2}q0,-14 30,-16` }));
  for (const box of drawing.boxes) {
    const [x, y] = box.at, op = head(box.op, 26);
    const room = Math.max(Math.floor((width - 26 - op.length * 9.4) / 6), 1);
    box.element = svg("g", { class: `box ${box.fault ? "fault" : box.family}`, transform: `translate(${x - width / 2},${y - height / 2})` },
      svg("title", {}, `${box.op} ${box.label}`),
      svg("rect", { width, height, rx: box.family === "port" ? 14 : 6 }),
      svg("text", { class: "op", x: 10, y: 18 }, op),
      svg("text", { class: "type", x: width - 10, y: 18 }, head(box.type.replaceAll(", ", ","), room)),
      svg("text", { class: "label", x: 10, y: 35 }, tail(box.label, 42)));
    box.element.onclick = () => select(box);
  }
  const layers = [drawing.paths, stubs, drawing.boxes.map((box) => box.element)];
  scene.replaceChildren(...layers.map((items) => items.reduce((layer, item) => (layer.append(item), layer), svg("g", {}))));
  markHits();
  select(null);
  showSummary();
  const scale = clamp((graph.clientWidth - 40) / drawing.size[0], 0.8, 1);
  const centre = drawing.size[0] * scale < graph.clientWidth ? drawing.size[0] / 2 : drawing.boxes[0].at[0];
  const top = drawing.size[0] * scale < graph.clientWidth ? 0 : drawing.boxes[0].at[1] - height / 2;
  look(graph.clientWidth / 2 - centre * scale, 24 - top * scale, scale);
}

function look(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  scene.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
  scene.classList.toggle("distant", scale < 0.3);
  drawOverview();
}

const fitting = () => Math.min((graph.clientWidth - 40) / drawing.size[0], (graph.clientHeight - 40) / drawing.size[1], 1);
const centreOn = ([x, y], scale) => look(graph.clientWidth / 2 - x * scale, graph.clientHeight / 2 - y * scale, scale);

function zoom(factor, x = graph.clientWidth / 2, y = graph.clientHeight / 2) {
  const ratio = clamp(view.scale * factor, Math.min(fitting(), 0.2), 3) / view.scale;
  look(x - (x - view.x) * ratio, y - (y - view.y) * ratio, view.scale * ratio);
}

function drawOverview() {
  const width = (overview.width = overview.clientWidth), height = (overview.height = overview.clientHeight);
  const context = overview.getContext("2d"), down = height / drawing.size[1];
  const thickness = clamp(drawing.box[1] * down, 1, 6);
  context.fillStyle = "#8793a599";
  for (const { at: [x, y] } of drawing.boxes) context.fillRect(6 + (x / drawing.size[0]) * (width - 20), y * down, 8, thickness);
  for (const box of drawing.boxes.filter((box) => box.hit || box.fault)) {
    context.fillStyle = box.hit ? "#f5b301" : "#d92d20";
    context.fillRect(0, box.at[1] * down, width, Math.max(thickness, 2));
  }
  context.fillStyle = "#3b76f044";
  context.fillRect(0, (-view.y / view.scale) * down, width, Math.max((graph.clientHeight / view.scale) * down, 4));
}

// The panels

const facts = (pairs) => html("dl", "", ...pairs.flatMap(([name, value]) => [html("dt", "", name), html("dd", "", value)]));
const section = (title, items, ...notes) => (items.length ? [html("h2", "", title), ...notes, ...items] : []);
const scrolling = (rows) => (rows.length ? [html("div", "rows", ...rows)] : []);

const breakable = (text) => text.split(/(?<=\.)(?=\D)/).flatMap((part) => [part, html("wbr")]);

function card(className, title, lines, action) {
  const element = html(action ? "button" : "div", `card ${className}`, html("b", "", ...breakable(title)),
    ...lines.filter(Boolean).map((line) => html("span", "", ...breakable(line))));
  element.onclick = action;
  return element;
}

function bar(className, name, share, figure, tip, action) {
  const fill = html("span", "bar");
  fill.style.width = `${100 * clamp(share, 0, 1)}%`;
  const row = html("button", `row ${className}`, html("span", "name", html("bdi", "", name)), html("span", "figure", figure), fill);
  return Object.assign(row, { title: tip, onclick: action });
}

function select(box) {
  const index = drawing.boxes.indexOf(box);
  for (const other of drawing.boxes) other.element.classList.toggle("selected", other === box);
  drawing.edges.forEach(([from, to], i) => drawing.paths[i].classList.toggle("lit", from === index || to === index));
  if (!box) {
    const hint = "Select an operator to see its attributes, and the PyTorch module and line that it came from.";
    return byId("detail").replaceChildren(html("h2", "", "Operator"), html("p", "note", hint));
  }
  const link = (other) => card(other.family, other.op, [other.label, other.type], () => reveal(drawing, other));
  const origins = box.origins ?? [];
  const errors = data.errors.filter((layer) => cameFrom(box, layer.name));
  const pairs = Object.entries(box.facts ?? { type: box.type }).filter(([, value]) => value);
  byId("detail").replaceChildren(
    html("h3", box.family, box.op), html("p", "", ...breakable(box.label)),
    box.fault ? html("p", "alert", box.fault) : "",
    ...section("From PyTorch", origins.map((o) => card("", o.module || o.node || o.op, [o.op, place(o)]))),
    ...section("Error against float", errors.map((layer) => card("convert", layer.name, [errorText(layer)]))),
    ...section("Attributes", pairs.length ? [facts(pairs)] : []),
    ...section("Opens", (box.opens ?? []).map((title) => card("", title, [], () => draw(data.drawings.find((d) => d.title === title))))),
    ...section("Constants", (box.constants ?? []).map(([type, values]) => card("move", type, [values]))),
    ...section("Reads", box.reads.map((from) => link(drawing.boxes[from]))),
    ...section("Read by", drawing.boxes.filter((other) => other.reads.includes(index)).map(link)));
}

function reveal(where, box) {
  draw(where);
  select(box);
  const scale = Math.max(view.scale, 0.8), width = drawing.size[0];
  centreOn([width * scale < graph.clientWidth ? width / 2 : box.at[0], box.at[1]], scale);
}

const cameFrom = (box, name) => (box.origins ?? []).some((o) => o.module === name || o.node === name);
const decibels = (value) => (typeof value === "number" ? `${value.toFixed(1)} dB` : value === "inf" ? "exact" : value);
const errorText = (layer) =>
  `own ${decibels(layer.own_sqnr)}, overall ${decibels(layer.sqnr)}, ${(100 * layer.clipped).toFixed(2)}% clipped`;

function revealFirst(test) {
  for (const where of data.drawings) {
    const box = where.boxes.find(test);
    if (box) return reveal(where, box);
  }
}

function programSections() {
  if (!data.program) return [];
  const { target, npu, fallbacks } = data.program;
  const system = npu ? [["system", npu.system_config], ["memory", npu.memory_mode]] : [];
  const best = Math.max(1, ...data.errors.map((layer) => layer.own_sqnr).filter(Number.isFinite));
  const layers = data.errors.map((layer) => {
    const sqnr = layer.own_sqnr === "inf" ? Infinity : Number(layer.own_sqnr) || 0;
    return bar(sqnr < 20 ? "fault" : sqnr < 30 ? "convert" : "math", layer.name, sqnr / best, decibels(layer.own_sqnr),
      `${layer.name} (${layer.op}): ${errorText(layer)}`, () => revealFirst((box) => cameFrom(box, layer.name)));
  });
  const hosted = fallbacks.map((f) => card("host", f.op, [`${f.module} ${place(f)}`.trim(), f.reason], () =>
    revealFirst((box) => box.family === "host" && box.op === f.op && box.origins[0].module === f.module && box.origins[0].line === f.line)));
  const delegates = data.files.map((file, index) => card("product", file.file,
    [`${count(operatorCount(file))} operators, ${bytes(file.bytes)}`, file.vela && `${count(file.vela.cycles)} cycles`],
    () => draw(data.drawings.find((d) => d.file === index))));
  return [
    ...section("Program", [facts([["target", target], ...system, ["delegates", count(delegates.length)], ["on the host", count(hosted.length)]])]),
    ...section("Delegates", scrolling(hosted.length ? delegates : [])),
    ...section("Fallbacks", scrolling(hosted)),
    ...section("Least accurate layers", scrolling(layers), html("p", "note", "Each layer's own SQNR; longer is better.")),
  ];
}

const operatorCount = (file) => Object.values(file.operators).reduce((a, b) => a + b, 0);

function fileSections(file) {
  if (!file) return [];
  const port = (kind) => (p) => card("port", p.name,
    [`${kind}, ${p.dtype}[${p.shape.join(", ")}]`, p.scale && `scale ${p.scale.toPrecision(4)}, zero point ${p.zero_point}`]);
  const most = Math.max(...Object.values(file.operators));
  const family = (op) => drawing.boxes.find((box) => box.op === op)?.family ?? "math";
  const vela = Object.entries(file.vela ?? {}).map(([name, figure]) =>
    name.endsWith("_bytes") ? [name.slice(0, -6).replace(/.ram/, (word) => word.toUpperCase()), bytes(figure)] : [name, count(figure)]);
  const objections = file.check?.objections ?? [];
  return [
    file.fault ? html("p", "alert", `Invalid: ${file.fault.message}`) : "",
    objections.length ? html("p", "alert", `${file.check.target} has ${objections.length} objection(s). ${objections[0]}`) : "",
    ...section("Vela's estimates", vela.length ? [facts(vela)] : []),
    ...section("File", [facts([
      ["version", file.version], ["needs", file.needs ?? "unknown"], ["operators", count(operatorCount(file))],
      ["weights", bytes(file.weight_bytes)], ["MACs", count(file.macs)], ["peak live memory", bytes(file.peak_live_bytes)]])]),
    ...section("Ports", scrolling([...file.inputs.map(port("input")), ...file.outputs.map(port("output"))])),
    ...section("Operators", Object.entries(file.operators).map(([op, number]) =>
      bar(family(op), op, number / most, count(number), op, () => find(op, (box) => box.op === op)))),
  ];
}

function showSummary() {
  byId("file").replaceChildren(...fileSections(data.files[drawing.file]));
}

// Search

function matching(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (box) => {
    box.text ??= [box.op, box.label, box.type, ...Object.values(box.facts ?? {}),
      ...(box.origins ?? []).flatMap((o) => [o.node, o.op, o.module, place(o)])].join("\n").toLowerCase();
    return words.length > 0 && words.every((word) => box.text.includes(word));
  };
}

function find(query, test = matching(query)) {
  search.value = query;
  hits = data.drawings.flatMap((where) => where.boxes.filter((box) => (box.hit = test(box))).map((box) => [where, box]));
  hitIndex = Math.max(hits.findIndex(([where]) => where === drawing), 0);
  markHits();
  drawOverview();
  step(0);
}

function markHits() {
  for (const box of drawing.boxes) box.element.classList.toggle("hit", Boolean(box.hit));
}

function step(by) {
  byId("found").textContent = search.value.trim() ? "no match" : "";
  if (!hits.length) return;
  hitIndex = (hitIndex + by + hits.length) % hits.length;
  byId("found").textContent = `${hitIndex + 1} of ${hits.length}`;
  reveal(...hits[hitIndex]);
}

// Events

function dragging(element, move) {
  element.onpointerdown = (start) => {
    const from = { ...view };
    element.onpointermove = (event) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      if (!event.buttons) return (element.onpointermove = null);
      // Capturing only once it has moved lets a plain click reach its box.
      if (Math.hypot(dx, dy) > 3) element.setPointerCapture(event.pointerId);
      move(event, from.x + dx, from.y + dy);
    };
  };
}

function moveAlong(event) {
  const y = clamp(event.offsetY / overview.clientHeight, 0, 1) * drawing.size[1];
  const nearest = drawing.boxes.reduce((a, b) => (Math.abs(b.at[1] - y) < Math.abs(a.at[1] - y) ? b : a), drawing.boxes[0]);
  if (nearest) centreOn([nearest.at[0], y], view.scale);
}

dragging(graph, (event, x, y) => look(x, y));
dragging(overview, moveAlong);
overview.onclick = moveAlong;
graph.addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = graph.getBoundingClientRect();
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(event.deltaY, -30, 30) / 100), event.clientX - left, event.clientY - top);
  else look(view.x - event.deltaX, view.y - event.deltaY);
}, { passive: false });
byId("zoom-in").onclick = () => zoom(1.4);
byId("zoom-out").onclick = () => zoom(1 / 1.4);
byId("fit").onclick = () => centreOn(drawing.size.map((length) => length / 2), fitting());
search.oninput = () => find(search.value);
search.onkeydown = (event) => { if (event.key === "Enter") step(event.shiftKey ? -1 : 1); };
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.focus();
};
window.onresize = drawOverview;

document.title = `${data.title} · tosakit`;
byId("title").textContent = data.title;
byId("drawings").append(...data.drawings.map(({ title }) => new Option(title)));
byId("drawings").hidden = data.drawings.length < 2;
byId("drawings").onchange = (event) => draw(data.drawings[event.target.selectedIndex]);
byId("summary").append(...programSections(), Object.assign(html("div"), { id: "file" }));
draw(data.drawings[0]);
