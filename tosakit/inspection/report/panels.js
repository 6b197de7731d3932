// The summary beside the graph, and the details of what is selected.

const ROWS_AT_FIRST = 5, SHORT_NAME = 10, POOR_SQNR = 20, GOOD_SQNR = 30, LEAST_CLIPPED_SHOWN = 1e-4;

const breakable = (text) => text.split(/(?<=\.)(?=\D)|(?<=[a-z])(?=[A-Z][a-z])/).flatMap((part) => [part, html("wbr")]);
const facts = (pairs) => (pairs.length ? [html("dl", "", pairs.flatMap(([name, value]) => [html("dt", "", name), html("dd", "", value)]))] : []);
const note = (text) => html("p", "note", text);
const going = (at) => at && (() => reveal(itemAt(at)));

function section(id, title, items, ...notes) {
  return items.length ? [Object.assign(html("section", "", html("h2", "", title), notes, items), id ? { id } : {})] : [];
}

// A long list shows its first rows, and builds the others when asked.
function listed(rows, element, first = ROWS_AT_FIRST) {
  if (rows.length <= first + 1) return rows.map(element);
  const more = html("button", "more", `Show all ${count(rows.length)}`);
  more.onclick = () => more.replaceWith(html("div", "", rows.slice(first).map(element)));
  return [...rows.slice(0, first).map(element), more];
}

function clickable(className, action, ...children) {
  return Object.assign(html(action ? "button" : "div", className, ...children), { onclick: action });
}

const card = (className, title, lines, action) => clickable(`card ${className}`, action,
  html("b", "", breakable(title)), lines.filter(Boolean).map((line) => html("span", "", breakable(line))));

function bar(className, name, share, figure, tip, action) {
  const fill = html("span", "bar");
  fill.style.width = `${100 * clamp(share, 0, 1)}%`;
  const row = clickable(`row ${className}`, action, html("span", "name", html("bdi", "", name)), html("span", "figure", figure), fill);
  return Object.assign(row, { title: tip });
}

const errorText = (layer) =>
  `effect ${decibels(layer.effect)}, own ${decibels(layer.own_sqnr)}, overall ${decibels(layer.sqnr)}${layer.clipped >= LEAST_CLIPPED_SHOWN ? `, ${(100 * layer.clipped).toFixed(2)}% clipped` : ""}`;
// A short name, such as a Sequential's "4", says little without its class.
// A layer that is among `rows` twice is told apart by its delegate.
function named(row, rows = []) {
  const isRepeated = state.view.files.length > 1 && rows.some((other) => other !== row && other.name === row.name);
  const remarks = [row.name.length <= SHORT_NAME && row.kind, isRepeated && `in delegate ${row.delegate}`].filter(Boolean);
  return remarks.length ? [row.name, html("span", "note", ` ${remarks.join(" ")}`)] : row.name;
}

const totalCost = () => sum(state.view.costs.map((row) => row.cost));

function showSummary() {
  const { program, files, alerts, checkedFor, objections, unit, costs, memory, whyNoMemory, whyNoErrors, devices = [], accuracy = [], widths = [], errors = [], fallbacks = [] } = state.view;
  const total = totalCost(), partial = files.some((file) => file.partial);
  const sqnrOf = (layer) => (layer.effect === "inf" ? Infinity : Number(layer.effect) || 0);
  const costRow = (row) => filled(bar("cost", named(row, costs), row.cost / costs[0].cost, `${compact(row.cost)} · ${percent(row.cost / total)}`,
    `${row.name} ${row.kind}: ${count(row.cost)} ${unit}`, going(row.at)),
    row.total > row.cost ? [html("span", "note", `its own ${count(row.cost)}, of the module's total ${count(row.total)}`)] : []);
  const widthRow = (row) => clickable("row", going(row.at), html("span", "name", html("bdi", "", named(row, widths))), html("span", "figure", row.text));
  const lacksProcessor = unit === "cycles" && devices.some(({ role }) => role === "processor");
  const errorRow = (layer) => bar(sqnrOf(layer) < POOR_SQNR ? "fault" : sqnrOf(layer) < GOOD_SQNR ? "convert" : "math", named(layer, errors),
    10 ** ((sqnrOf(errors[0]) - sqnrOf(layer)) / 20) || 0, decibels(layer.effect), `${layer.name} (${layer.op}): ${errorText(layer)}`, going(layer.at));
  byId("summary").replaceChildren(
    ...alerts.map(({ text, at }) => clickable("alert", going(at), text)),
    objections.length ? clickable("alert", () => byId("objections").scrollIntoView(), `${checkedFor} has ${counted(objections.length, "objection")}`) : "",
    ...section("totals", program ? "Program" : "File", facts(program ?? files[0].rows),
      partial ? note("Reading stopped at a fault, so these figures cover only the operators before it.") : ""),
    ...section("memory", "Memory", memory ? facts(memory.rows) : [whyNoMemory].filter(Boolean).map(note)),
    ...section("accuracy", "Accuracy against float", facts(accuracy)),
    ...section("objections", "Objections", listed(objections, ({ text, at }) => clickable("card fault", going(at), breakable(text)))),
    ...section("fallbacks", "Fallbacks", listed(fallbacks, (f) => card("host", f.op, [`${f.module} ${f.place}`.trim(), f.reason], going(f.at)))),
    ...section("costs", `Costliest layers, in ${unit}${partial ? " (partial)" : ""}`, listed(costs, costRow),
      lacksProcessor ? note("The NPU's only. The processor's are not known.") : ""),
    ...section("errors", "Least accurate layers", whyNoErrors ? [note(whyNoErrors)] : listed(errors, errorRow),
      whyNoErrors ? "" : note("Effect on the outputs. A longer bar is more error.")),
    ...memoryRanking("sram", "Layers with the most SRAM in use", "sram_bytes"),
    ...memoryRanking("flash", "Layers with the most flash", "flash_bytes"),
    ...section("widths", "Layers that are not 8-bit", listed(widths, widthRow), note("The bits of activations (a) and of weights (w).")));
}

function graphDetails() {
  const { files, program, memory, devices } = state.view, file = files[state.drawing.file];
  const delegate = (file, index) => {
    const { name, role } = devices[index], operators = counted(sum(Object.values(file.operators)), "operator");
    return card(familyOf(role ?? "NPU"), file.file, [role && `on the ${role}, ${name}`, operators], () => draw(state.view.drawings[file.drawing]));
  };
  const hint = note(file ? "Click a block to open it, and an operator to see its attributes and its line of PyTorch." : "Double-click a delegate to open it.");
  const live = memory ? stepDetails(state.step ?? memory.peak) : [];
  if (!file) return [hint, ...live, ...section("delegates", "Delegates", files.map(delegate))];
  const ports = [...file.inputs.map((port) => ["INPUT", port]), ...file.outputs.map((port) => ["OUTPUT", port])];
  const { items } = state.view.drawings[file.drawing];
  const portCard = ([op, p]) => {
    const box = items.find((box) => box.op === op && box.label === p.name);
    const grid = p.scale && `scale ${p.scale.toPrecision(4)}, zero point ${p.zero_point}`;
    return card("port", p.name, [`${op.toLowerCase()}, ${p.dtype}[${p.shape.join(",")}]`, grid], box && (() => reveal(box)));
  };
  const most = largest(Object.values(file.operators));
  const family = (op) => items.find((box) => box.op === op)?.family ?? "math";
  return [
    hint,
    ...live,
    ...section("ports", "Ports", listed(ports, portCard, 4)),
    ...section("operators", `Operators${file.partial ? " (partial)" : ""}`, listed(Object.entries(file.operators), ([op, number]) =>
      bar(family(op), op, number / most, count(number), op, () => find(op)), 10)),
    ...section("file", file.file, program ? facts(files.length > 1 ? file.rows : file.rows.slice(0, 2)) : []),
  ];
}

const itemCard = (item) => (isBlock(item)
  ? card("module", item.label, [item.kind, figureOf(item)], () => reveal(item))
  : card(item.family, item.op, [item.module || item.label, tight(item.type ?? ""), item.drawing !== state.drawing && `in ${item.drawing.title}`], () => reveal(item)));

// The boxes beyond an item that it reads, or that read it. `across` names those in other drawings.
function neighbours(item, side, across) {
  const inside = new Set(boxesIn(item)), far = [...inside].flatMap((box) => box[across] ?? []).map(itemAt);
  // A delegate's own port says more than its box does.
  const near = [...inside].flatMap((box) => box[side]).filter((box) => !inside.has(box) && !(far.length && "delegate" in box));
  return [...new Set([...near, ...far])];
}

// For a module, the lines of its own operators come before those of its submodules.
function sourceCards(item) {
  if (!isBlock(item)) return (item.origins ?? []).map(([node, op, module, place]) => card("", module || node || op, [op, place]));
  const boxes = boxesIn(item).sort((a, b) => (b.module === item.path) - (a.module === item.path)), lines = new Map();
  for (const box of boxes) {
    const [, op, , place] = box.origins?.[0] ?? [];
    if (place && !lines.has(place)) lines.set(place, card("", place, [op], () => reveal(box)));
  }
  return lines.size ? listed([...lines.values()], (element) => element, 3) : [note("No line of your own code calls it.")];
}

// A block may be only one visit to its module, and the module's own work only a part of the block's.
function moduleFacts(item, key, text) {
  const [own, total] = item.whole?.[key] ?? [0, 0], isPart = Math.round(item[key]) !== total;
  return total ? [
    ...(isPart ? [["in this block", `${item.rough ? "about " : ""}${text(item[key])}`]] : []),
    [isPart ? "total, wherever it runs" : "total", text(total)],
    ...(own < total ? [["own, without submodules", text(own)]] : []),
  ] : [];
}

function costFacts(item) {
  const { unit } = state.view, pairs = item.macs ? [["MACs", count(item.macs)]] : [];
  if (!item.cost) return pairs;
  if (isBlock(item)) return [...moduleFacts(item, "cost", count), ["share", percent((item.whole.cost[1] || item.cost) / totalCost())]];
  const ofLayer = unit === "cycles" && "layer" in item;
  if (ofLayer || !item.macs) pairs.push([ofLayer ? "its layer's cycles" : unit, count(item.cost)]);
  return [...pairs, ["share", percent(item.cost / totalCost())]];
}

function itemDetails(item) {
  const block = isBlock(item);
  const errors = (state.view.errors ?? []).filter((layer) => itemAt(layer.at) === item || (block && layer.at && around(itemAt(layer.at)).includes(item)));
  const within = (name) => (block && name.startsWith(`${item.path}.`) ? name.slice(item.path.length + 1) : name);
  const figures = block ? [["operators", count(item.operators)]] : [["delegate" in item ? "device" : "result", tight(item.type ?? "")], ...Object.entries(item.facts ?? {})];
  const ofLayer = "layer" in item ? "its layer's " : "";
  const flash = block ? moduleFacts(item, "flash", bytes) : item.flash ? [[`${ofLayer}total`, bytes(item.flash)]] : [];
  const refused = boxesIn(item).filter((box) => box.fault && box !== item);
  return [
    Object.assign(clickable("close", () => select(null), "×"), { ariaLabel: "Close" }),
    html("h3", block ? "module" : item.family, breakable(block ? item.kind || item.label : item.op)),
    html("p", "", breakable(block ? item.path : item.module || item.label)),
    item.fault ? html("p", "alert", item.fault) : "",
    ...(state.step === null ? [] : stepDetails(state.step)),
    ...section("refused", "Refused", listed(refused, (box) => card("fault", box.op, [box.fault], () => reveal(box)), 3)),
    ...section("cost", block ? `Cost, in ${state.view.unit}` : "Cost", facts(costFacts(item))),
    ...section("", "SRAM", facts(item.sram ? [["most in use as it runs", bytes(item.sram)]] : [])),
    ...section("", "Flash", facts(flash)),
    ...section("source", "From PyTorch", sourceCards(item)),
    ...section("", "Error against float", listed(errors, (layer) => card("convert", within(layer.name), [errorText(layer)], going(layer.at)), 3)),
    ...section("", block ? "Size" : "Attributes", facts([...figures, [`${ofLayer}widths`, item.widths]].filter(([, value]) => value))),
    ...section("", "Opens", (item.opens ?? []).map(([role, index]) => card("", role, [], () => draw(state.view.drawings[index])))),
    ...section("", "Constants", (item.constants ?? []).map(([type, values]) => card("move", tight(type), [values]))),
    ...section("", "Submodules", listed(item.children?.filter(isBlock) ?? [], itemCard)),
    ...section("reads", "Reads", listed(neighbours(item, "operands", "from"), itemCard)),
    ...section("readers", "Read by", listed(neighbours(item, "readers", "to"), itemCard)),
  ];
}

function showDetails() {
  byId("detail").replaceChildren(...(state.selected ? itemDetails(state.selected) : graphDetails()));
  byId("detail").scrollTop = 0;
}
