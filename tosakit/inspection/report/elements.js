// What all the scripts share. Text from the model only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// `view` is the file or variant on show, and `drawing` the one of its graphs that is drawn.
// `step` is the position of the step that was chosen in the chart.
const state = { view: null, drawing: null, selected: null, step: null, colour: "kind" };

function filled(element, children) {
  for (const child of children) element.append(child);
  return element;
}

function html(tag, className, ...children) {
  return filled(Object.assign(document.createElement(tag), className ? { className } : {}), children.flat());
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(byId("graph").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return filled(element, children.flat());
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers, least = 0) => numbers.reduce((a, b) => Math.max(a, b), least);
const head = (text, room) => (text.length > room ? text.slice(0, Math.max(room - 1, 0)) + "…" : text);
const tail = (text, room) => (text.length > room ? "…" + text.slice(text.length - room + 1) : text);
const count = (number) => Math.round(number).toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;
const bytes = (size) => {
  const power = clamp(Math.floor(Math.log2(size) / 10), 0, 3);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${count(size)} B`;
};
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const decibels = (value) => (typeof value === "number" ? `${value.toFixed(1)} dB` : value === "inf" ? "exact" : value);
const tight = (text) => text.replace(/,\s+/g, ",");
const familyOf = (role) => ({ NPU: "product", processor: "processor" })[role] ?? "move";

// An item is a box, which is one operator, or a block, which is a module and has `children`.
const isBlock = (item) => "children" in item;

function around(item) {
  const blocks = [];
  for (let block = item.block; block; block = block.block) blocks.push(block);
  return blocks;
}

const boxesIn = (item) => (isBlock(item) ? item.children.flatMap(boxesIn) : [item]);

// Turns a drawing's positions into references, and gives it a `root` block.
function link(drawing) {
  const { items } = drawing;
  drawing.root = { children: [], open: true, operators: 0 };
  for (const item of items) {
    if ("path" in item) Object.assign(item, { children: [], operators: 0 });
    else item.readers = [];
  }
  for (const item of items) {
    item.drawing = drawing;
    item.block = items[item.parent] ?? drawing.root;
  }
  for (const box of items.filter((item) => !isBlock(item))) {
    box.operands = [...new Set(box.reads)].map((index) => items[index]);
    for (const operand of box.operands) operand.readers.push(box);
    // Each block lists its children in the order in which they start to run.
    for (let item = box; item.block; item = item.block) {
      if (!item.listed) item.block.children.push(item);
      item.listed = true;
      if (box.family !== "port") item.block.operators++;
    }
    for (const operand of box.operands) connect(operand, box);
  }
}

// Within an open block, edges from outside start at one dot, and edges to the outside end at another.
const gate = (block, side) => (block[side] ??= { width: 0, height: 0, side });

// An edge is drawn between the two children of the innermost block that holds both its ends.
function connect(operand, box) {
  const [from, to] = [operand, box].map((end) => [end, ...around(end)].reverse());
  const level = from.findIndex((item, depth) => item !== to[depth]);
  (to[level].sources ??= new Set()).add(from[level]);
  for (const inner of from.slice(level + 1)) (gate(inner.block, "exit").sources ??= new Set()).add(inner);
  for (const inner of to.slice(level + 1)) (inner.sources ??= new Set()).add(gate(inner.block, "entry"));
}

const itemAt = (at) => at && state.view.drawings[at[0]].items[at[1]];
