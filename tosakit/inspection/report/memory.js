// SRAM over a run: the chart below the graph, and the lists of what takes the memory.

const [chart, plot] = ["chart", "plot"].map(byId);
const HEADROOM = 1.18, FARTHEST_BUDGET = 2.5, MOST_LAYERS_NAMED = 3;
const KINDS = { input: "input", result: "result", scratch: "scratch", weights: "copied weights", state: "state" };

const layersText = ({ layers }) =>
  layers.slice(0, MOST_LAYERS_NAMED).join(", ") + (layers.length > MOST_LAYERS_NAMED ? ` and ${layers.length - MOST_LAYERS_NAMED} more` : "");
const stepText = (step) => `${bytes(step.sram_bytes)} in ${layersText(step)}`;

function runsIn(item, step) {
  if ("delegate" in item) return item.delegate === step.delegate;
  const isOwn = isBlock(item) ? (name) => `${name}.`.startsWith(`${item.path}.`) : (name) => name === item.layer;
  return item.drawing.file === step.delegate && step.layers.some(isOwn);
}

// The plot is one unit wide for each step and one unit high, and is stretched to its frame.
function drawChart() {
  const { memory, devices } = state.view;
  chart.hidden = !memory;
  if (!memory) return;
  const { steps, peak, footprint, budget } = memory, most = steps[peak].sram_bytes;
  const limits = [["budget", budget.sram_bytes], ["footprint", footprint?.sram_bytes]].filter(([, size]) => size);
  const drawn = limits.filter(([name, size]) => name !== "budget" || size < FARTHEST_BUDGET * most);
  const top = HEADROOM * largest([most, ...drawn.map(([, size]) => size)], 1);
  const columns = (className, chosen) => svg("path", { class: className,
    d: steps.map((step, index) => (chosen(step, index) ? `M${index},1V${1 - step.sram_bytes / top}h1V1z` : "")).join("") });
  const roleOf = (step) => devices[step.delegate]?.role ?? "copies";
  const roles = [...new Set(steps.map(roleOf))];
  plot.setAttribute("viewBox", `0 0 ${steps.length} 1`);
  plot.replaceChildren(
    ...roles.map((role) => columns(`area ${familyOf(role)}`, (step) => roleOf(step) === role)),
    columns("area chosen", (step, index) => (state.step === null ? state.selected && runsIn(state.selected, step) : index === state.step)),
    svg("path", { class: "peak", d: `M${peak + 0.5},1V${1 - most / top}` }),
    ...drawn.map(([name, size]) => svg("path", { class: name, d: `M0,${1 - size / top}H${steps.length}` })));
  byId("legend").replaceChildren(
    ...(roles.length > 1 ? roles : []).map((role) => html("span", `swatch ${familyOf(role)}`, role)),
    ...limits.map(([name, size]) => html("span", drawn.some(([own]) => own === name) ? name : "", `${name} ${bytes(size)}`)));
  showReading(null);
}

function showReading(pointed) {
  const { steps, peak } = state.view.memory, index = pointed ?? state.step ?? peak;
  byId("reading").textContent = (index === peak ? "peak " : "") + stepText(steps[index]);
}

// Several steps may share a pixel. The fullest of them is the one that shows.
function stepUnder(event) {
  const { steps } = state.view.memory, { left, width } = plot.getBoundingClientRect();
  const [first, last] = [-1, 1].map((by) => clamp(Math.floor(((event.clientX + by - left) / width) * steps.length), 0, steps.length - 1));
  const sizes = steps.slice(first, last + 1).map((step) => step.sram_bytes);
  return first + sizes.indexOf(largest(sizes));
}

function showStep(index, at = state.view.memory.steps[index].at) {
  if (at) reveal(itemAt(at), index);
  else select(null, index);
}

function stepDetails(index) {
  const { steps, tensors, peak } = state.view.memory, step = steps[index];
  const row = ([position, size]) => {
    const { owner, kind, type, size_bytes, at } = tensors[position];
    const sharing = size < size_bytes ? `, shares ${bytes(size_bytes - size)}` : "";
    const element = bar("product", owner, size / step.live[0][1], bytes(size), `${owner}: ${count(size)} bytes`, at && (() => showStep(index, at)));
    return filled(element, [html("span", "note", `${KINDS[kind]} ${tight(type)}`.trim() + sharing)]);
  };
  const rest = step.sram_bytes - sum(step.live.map(([, size]) => size));
  return section("live", index === peak ? "In SRAM at the peak" : `In SRAM at step ${count(index + 1)} of ${count(steps.length)}`,
    [...listed(step.live, row), rest ? note(`Smaller tensors take ${bytes(rest)}.`) : ""], note(stepText(step)));
}

function memoryRanking(id, title, key, ...notes) {
  const rows = (state.view.memory?.layers ?? []).filter((row) => row[key]).sort((a, b) => b[key] - a[key]);
  return section(id, title, listed(rows, (row) =>
    bar("product", named(row, rows), row[key] / rows[0][key], bytes(row[key]), `${row.name}: ${count(row[key])} bytes`, going(row.at))), ...notes);
}
