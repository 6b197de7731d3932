// The summary beside the graph, and the details of what is selected.

const ROWS_AT_FIRST = 6, SHORT_NAME = 10, POOR_SQNR = 20, GOOD_SQNR = 30, LEAST_CLIPPED_SHOWN = 1e-4;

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
const named = ({ name, kind }) => (kind && name.length <= SHORT_NAME ? [name, html("span", "note", ` ${kind}`)] : name);
const totalCost = () => sum(state.view.costs.map((row) => row.cost));

function showSummary() {
  const { program, files, alerts, checkedFor, objections, unit, costs, accuracy = [], widened = [], errors = [], fallbacks = [] } = state.view;
  const total = totalCost(), partial = files.some((file) => file.partial);
  const sqnrOf = (layer) => (layer.effect === "inf" ? Infinity : Number(layer.effect) || 0);
  const costRow = (row) => bar("cost", named(row), row.cost / costs[0].cost, `${compact(row.cost)} · ${percent(row.cost / total)}`,
    `${row.name} ${row.kind}: ${count(row.cost)} ${unit}`, going(row.at));
  const errorRow = (layer) => bar(sqnrOf(layer) < POOR_SQNR ? "fault" : sqnrOf(layer) < GOOD_SQNR ? "convert" : "math", named(layer),
    10 ** ((sqnrOf(errors[0]) - sqnrOf(layer)) / 20) || 0, decibels(layer.effect), `${layer.name} (${layer.op}): ${errorText(layer)}`, going(layer.at));
  byId("summary").replaceChildren(
    ...alerts.map(({ text, at }) => clickable("alert", going(at), text)),
    ...section("objections", `${checkedFor} has ${counted(objections.length, "objection")}`,
      objections.map(({ text, at }) => clickable("card fault", going(at), breakable(text)))),
    ...section("totals", program ? "Program" : "File", facts(program ?? files[0].rows),
      partial ? note("Reading stopped at a fault, so these figures cover only the operators before it.") : ""),
    ...section("accuracy", "Accuracy against float", facts(accuracy)),
    ...section("fallbacks", "Fallbacks", listed(fallbacks, (f) => card("host", f.op, [`${f.module} ${f.place}`.trim(), f.reason], going(f.at)))),
    ...section("costs", `Costliest layers, in ${unit}${partial ? " (partial)" : ""}`, listed(costs, costRow)),
    ...section("errors", "Least accurate layers", listed(errors, errorRow), note("Effect on the outputs. A longer bar is more error.")),
    ...section("widened", "Widened", listed(widened, ({ text, at }) => clickable("card convert", going(at), breakable(text)))));
}

function graphDetails() {
  const { files, program } = state.view, file = files[state.drawing.file];
  const delegate = (file) => card("product", file.file, [counted(sum(Object.values(file.operators)), "operator")],
    () => draw(state.view.drawings[file.drawing]));
  const hint = note("Click a block to open it, and an operator to see its attributes and its line of PyTorch.");
  if (!file) return [hint, ...section("delegates", "Delegates", files.map(delegate))];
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
    ...section("ports", "Ports", listed(ports, portCard, 4)),
    ...section("operators", `Operators${file.partial ? " (partial)" : ""}`, listed(Object.entries(file.operators), ([op, number]) =>
      bar(family(op), op, number / most, count(number), op, () => find(op)), 10)),
    ...section("file", file.file, program ? facts(files.length > 1 ? file.rows : file.rows.slice(0, 2)) : []),
  ];
}

const itemCard = (item) => (isBlock(item)
  ? card("module", item.label, [item.kind, figureOf(item)], () => reveal(item))
  : card(item.family, item.op, [item.module || item.label, tight(item.type ?? "")], () => reveal(item)));

function costFacts(item) {
  const { unit } = state.view, pairs = item.macs ? [["MACs", count(item.macs)]] : [];
  if (!item.cost) return pairs;
  const ofLayer = unit === "cycles" && "layer" in item;
  if (ofLayer || !item.macs) pairs.push([ofLayer ? "its layer's cycles" : unit, `${item.rough ? "about " : ""}${count(item.cost)}`]);
  return [...pairs, ["share", percent(item.cost / totalCost())]];
}

function itemDetails(item) {
  const block = isBlock(item);
  const errors = (state.view.errors ?? []).filter((layer) => itemAt(layer.at) === item || (block && layer.at && around(itemAt(layer.at)).includes(item)));
  const within = (name) => (block && name.startsWith(`${item.path}.`) ? name.slice(item.path.length + 1) : name);
  const figures = block ? [["operators", count(item.operators)]] : [["result", tight(item.type ?? "")], ...Object.entries(item.facts ?? {})];
  return [
    Object.assign(clickable("close", () => select(null), "×"), { ariaLabel: "Close" }),
    html("h3", block ? "module" : item.family, breakable(block ? item.kind || item.label : item.op)),
    html("p", "", breakable(block ? item.path : item.module || item.label)),
    item.fault ? html("p", "alert", item.fault) : "",
    ...section("", "Cost", facts(costFacts(item))),
    ...section("", "From PyTorch", (item.origins ?? []).map(([node, op, module, place]) => card("", module || node || op, [op, place]))),
    ...section("", "Error against float", listed(errors, (layer) => card("convert", within(layer.name), [errorText(layer)], going(layer.at)), 3)),
    ...section("", block ? "Size" : "Attributes", facts(figures.filter(([, value]) => value))),
    ...section("", "Opens", (item.opens ?? []).map(([role, index]) => card("", role, [], () => draw(state.view.drawings[index])))),
    ...section("", "Constants", (item.constants ?? []).map(([type, values]) => card("move", tight(type), [values]))),
    ...section("", "Submodules", listed(item.children?.filter(isBlock) ?? [], itemCard)),
    ...section("", "Reads", listed(item.operands ?? [], itemCard)),
    ...section("", "Read by", listed(item.readers ?? [], itemCard)),
  ];
}

function showDetails() {
  byId("detail").replaceChildren(...(state.selected ? itemDetails(state.selected) : graphDetails()));
  byId("detail").scrollTop = 0;
}
