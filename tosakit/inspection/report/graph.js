// Draws the graph, and moves the camera over it.

const [graph, scene, overview] = ["graph", "scene", "overview"].map(byId);
// `moved` is whether the user has chosen this view. If not, it is chosen again when the window changes.
const camera = { x: 0, y: 0, scale: 1, moved: false };
const MARGIN = 24, READABLE_SCALE = 0.75, DISTANT_SCALE = 0.6, SMALLEST_FIT = 0.3;
const OPERATORS_OPENED_AT_ONCE = 8, WRAPPER_SHARE = 0.6;
let shown = [], edges = [];

// At first, only the blocks that hold most of the model are open, unless the model is tiny.
function foldAll(drawing) {
  const total = drawing.root.operators;
  for (const block of drawing.items.filter(isBlock)) {
    const isWrapper = block.operators > WRAPPER_SHARE * total && block.children.some(isBlock);
    block.open = total <= OPERATORS_OPENED_AT_ONCE || isWrapper;
  }
}

function render() {
  const { root } = state.drawing;
  measure(root);
  [shown, edges] = [[], []];
  const layers = { frames: [], edges: [], boxes: [] };
  (function place(block, x, y) {
    Object.assign(block, { x, y });
    if (block !== root) shown.push(block);
    if (!block.open) return;
    for (const edge of block.edges) {
      edge.element = svg("path", { class: "edge", d: edge.d, transform: `translate(${x},${y})` });
      edges.push(edge);
    }
    for (const { left, top } of [block.entry, block.exit].filter(Boolean)) layers.boxes.push(svg("circle", { cx: x + left, cy: y + top, r: 3 }));
    for (const child of block.children) place(child, x + child.left, y + child.top);
  })(root, 0, 0);
  for (const item of shown) layers[item.open ? "frames" : "boxes"].push((item.element = itemElement(item)));
  layers.edges = edges.map((edge) => edge.element);
  scene.replaceChildren(...Object.values(layers).map((layer) => svg("g", {}, layer)));
  paint();
}

function figureOf(item) {
  if (state.colour === "error") return "sqnr" in item ? decibels(item.sqnr) : "";
  if (item.refused && state.colour === "kind") return `${count(item.refused)} refused`;
  if (!isBlock(item) && !("delegate" in item)) return "";
  const about = item.rough ? "≈" : "";
  if (state.colour === "sram") return item.sram ? bytes(item.sram) : "";
  if (state.colour === "flash") return item.flash ? about + bytes(item.flash) : "";
  return item.cost ? `${about}${compact(item.cost)} ${state.view.unit}` : "";
}

function itemElement(item) {
  const { width, height } = item, block = isBlock(item), indent = block ? 28 : 10;
  const figure = figureOf(item), widths = block ? item.widths ?? "" : "";
  const name = block ? tail(item.label, Math.min(24, Math.floor((width - 44 - widths.length * 6) / 8))) : head(item.op, 24);
  const second = block ? item.kind || (item.operators ? counted(item.operators, "operator") : counted(item.children.length, "port")) : item.label;
  const type = widths || head(tight(item.type ?? ""), Math.floor((width - 26 - name.length * 8.8) / 6));
  const room = Math.floor((width - indent - 16 - figure.length * 6) / 6.8);
  // From afar, only a name is shown, as large as its box allows.
  const far = tail(block ? item.label : item.family === "port" ? item.label : item.op, 16);
  item.heading = svg("g", {},
    svg("text", { class: block ? "module" : "op", x: indent, y: 18 }, name),
    svg("text", { class: "label", x: indent, y: 35 }, (item.family === "host" ? tail : head)(second, room)),
    svg("text", { class: "far", x: item.open ? 12 : width / 2, y: BOX.height / 2, style: `--most:${Math.min(34, 350 / (far.length || 1))}px` }, far),
    block ? svg("path", { class: "chevron", d: item.open ? "M10,11l5,5l5,-5" : "M12,9l5,5l-5,5" }) : []);
  const element = svg("g", { class: block ? `block ${item.open ? "open" : "folded"} ${around(item).length % 2 ? "odd" : ""} ${item.refused ? "fault" : ""}` : `box ${item.fault || item.refused ? "fault" : item.family}`, transform: `translate(${item.x},${item.y})` },
    svg("title", {}, block ? `${item.path} ${item.kind}` : `${item.op} ${item.type ?? ""} ${item.module ?? item.label}${item.opens ? "\nDouble-click to open it" : ""}`),
    svg("rect", { width, height, rx: item.family === "port" ? 16 : block ? 9 : 5 }),
    item.heading,
    svg("text", { class: "type", x: width - 10, y: 18 }, type),
    svg("text", { class: "figure", x: width - 10, y: 35 }, figure));
  element.onclick = (event) => {
    const belowTitle = event.clientY - element.querySelector("rect").getBoundingClientRect().top > FRAME.top * camera.scale;
    if (block && !(item.open && belowTitle)) toggle(item);
    select(item);
  };
  if (item.opens) element.ondblclick = () => draw(state.view.drawings[item.opens.at(-1)[1]]);
  return element;
}

// The middle of the block's title stays where it is on the screen.
function toggle(block) {
  const [x, y] = [block.x + block.width / 2, block.y];
  block.open = !block.open;
  keepOpenBlocks();
  render();
  moveTo(camera.x + (x - block.x - block.width / 2) * camera.scale, camera.y + (y - block.y) * camera.scale);
}

// Colours are relative to the worst of the items on show.
function paint() {
  const amount = (item) => (state.colour === "error" ? 10 ** (-(item.sqnr ?? Infinity) / 20) : item[state.colour] ?? 0);
  const most = largest(shown.filter((item) => !item.open).map(amount)) || 1;
  const selected = state.selected && [state.selected, ...around(state.selected)];
  scene.dataset.colour = state.colour;
  for (const item of shown) {
    item.heat = item.open ? 0 : amount(item) / most;
    item.element.style.setProperty("--heat", item.heat);
    item.element.classList.toggle("selected", item === state.selected || (!item.open && Boolean(selected?.includes(item))));
    item.element.classList.toggle("hit", isHit(item));
  }
  for (const { element, from, to } of edges) element.classList.toggle("lit", from === state.selected || to === state.selected);
  drawOverview();
}

function look(x, y, scale = camera.scale) {
  Object.assign(camera, { x, y, scale });
  scene.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
  scene.classList.toggle("distant", scale < DISTANT_SCALE);
  scene.style.setProperty("--scale", scale < DISTANT_SCALE ? scale : 1);
  // The title of a wide block slides along its top, to stay in sight.
  for (const block of shown.filter((item) => item.open)) {
    block.heading.setAttribute("transform", `translate(${clamp(-x / scale - block.x, 0, block.width - BOX.width)})`);
  }
  drawOverview();
}

function moveTo(x, y, scale) {
  camera.moved = true;
  look(x, y, scale);
}

function scaleToFit() {
  const { width, height } = state.drawing.root;
  return Math.min((graph.clientWidth - 2 * MARGIN) / width, (graph.clientHeight - 2 * MARGIN) / height, 1);
}

const restingTop = (scale) => Math.max((graph.clientHeight - state.drawing.root.height * scale) / 3, MARGIN);

// For a graph that is wider than the window: the middle of the part of its top with the most work.
function busiestMiddle(scale) {
  const [width, height] = [graph.clientWidth, graph.clientHeight].map((length) => Math.max((length - MARGIN) / scale, BOX.width));
  const closed = shown.filter((item) => !item.open), bottom = height - largest(closed.map((item) => -item.y), -Infinity);
  const top = closed.filter((item) => item.y <= bottom).sort((a, b) => a.x - b.x);
  const work = (items) => sum(items.map((item) => item.operators ?? Number(item.family !== "port")));
  const windows = top.map((left) => top.filter((item) => item.x >= left.x && item.x + BOX.width <= left.x + width));
  const best = windows.reduce((a, b) => (work(b) > work(a) ? b : a));
  return (best[0].x + best.at(-1).x + BOX.width) / 2;
}

// Shows the whole graph, or its start if that would take a scale below `least`.
function fit(least) {
  const { root } = state.drawing, scale = Math.max(scaleToFit(), least);
  const middle = root.width * scale > graph.clientWidth ? busiestMiddle(scale) : root.width / 2;
  look(graph.clientWidth / 2 - middle * scale, restingTop(scale), scale);
  camera.moved = false;
  camera.least = least;
}

function centreOn(item, scale = Math.max(camera.scale, READABLE_SCALE)) {
  const { root } = state.drawing;
  const middle = root.width * scale < graph.clientWidth ? root.width / 2 : item.x + item.width / 2;
  const height = Math.min(item.height * scale, graph.clientHeight - 2 * MARGIN);
  const y = (graph.clientHeight - height) / 2 - item.y * scale;
  moveTo(graph.clientWidth / 2 - middle * scale, Math.min(y, restingTop(scale)), scale);
}

function zoom(factor, x = graph.clientWidth / 2, y = graph.clientHeight / 2) {
  const ratio = clamp(camera.scale * factor, clamp(scaleToFit(), 0.01, 0.2), 3) / camera.scale;
  moveTo(x - (x - camera.x) * ratio, y - (y - camera.y) * ratio, camera.scale * ratio);
}

function drawOverview() {
  const { root } = state.drawing;
  overview.hidden = root.height * camera.scale < 1.5 * graph.clientHeight;
  if (overview.hidden) return;
  const width = (overview.width = overview.clientWidth), height = (overview.height = overview.clientHeight);
  const context = overview.getContext("2d"), down = height / root.height;
  const thickness = clamp(BOX.height * down, 1, 6), closed = shown.filter((item) => !item.open);
  for (const item of closed) {
    context.fillStyle = item.heat > 0.1 ? `rgb(240 100 30 / ${item.heat})` : "#8793a577";
    context.fillRect(4 + ((item.x + BOX.width / 2) / root.width) * (width - 16), item.y * down, 8, thickness);
  }
  for (const item of closed.filter((item) => isHit(item) || item.fault || item.refused)) {
    context.fillStyle = item.fault || item.refused ? "#d92d20" : "#f5b301";
    context.fillRect(0, item.y * down, width, Math.max(thickness, 2));
  }
  context.fillStyle = "#3b76f033";
  context.fillRect(0, (-camera.y / camera.scale) * down, width, Math.max((graph.clientHeight / camera.scale) * down, 4));
}
