// What the user can do, and the page's start.

// Blocks that were opened only to show an item fold again when the next item is shown.
let openedToReveal = [];
const keepOpenBlocks = () => (openedToReveal = []);

function showView(view, position = 0) {
  for (const drawing of view.drawings.filter((drawing) => !drawing.root)) {
    link(drawing);
    foldAll(drawing);
  }
  state.view = view;
  byId("variants").selectedIndex = data.views.indexOf(view);
  byId("drawings").replaceChildren(...view.drawings.map(({ title }) => new Option(title)));
  byId("drawings").hidden = view.drawings.length < 2;
  byId("by-cost").disabled = !view.costs.length;
  byId("by-error").disabled = !view.errors?.length;
  byId("by-sram").hidden = byId("by-flash").hidden = byId("by-sram").disabled = byId("by-flash").disabled = !view.memory;
  if (byId(`by-${state.colour}`).disabled) state.colour = "kind";
  showSummary();
  draw(view.drawings[position] ?? view.drawings[0]);
  markMatches(search.value);
}

function draw(drawing) {
  Object.assign(state, { drawing, selected: null, step: null });
  byId("drawings").selectedIndex = state.view.drawings.indexOf(drawing);
  byId("folding").hidden = !drawing.items.some(isBlock);
  colourBy(state.colour);
  showDetails();
  drawChart();
  showHint();
  fit(READABLE_SCALE);
}

function colourBy(colour) {
  state.colour = colour;
  for (const button of byId("colours").querySelectorAll("button")) button.ariaPressed = button.id === `by-${colour}`;
  render();
  look(camera.x, camera.y);
}

function select(selected, step = null) {
  Object.assign(state, { selected, step });
  paint();
  showDetails();
  drawChart();
}

function reveal(item, step = null) {
  if (item.drawing !== state.drawing) draw(item.drawing);
  const needed = around(item);
  const spare = openedToReveal.filter((block) => !needed.includes(block)), folded = needed.filter((block) => !block.open);
  openedToReveal = [...openedToReveal.filter((block) => needed.includes(block)), ...folded];
  for (const block of [...spare, ...folded]) block.open = !block.open;
  if (spare.length || folded.length) render();
  select(item, step);
  centreOn(item);
}

function refold(change) {
  keepOpenBlocks();
  change();
  render();
  fit(READABLE_SCALE);
}

function dragging(element, move) {
  element.onpointerdown = (start) => {
    const from = { ...camera };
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
  const y = clamp(event.offsetY / overview.clientHeight, 0, 1) * state.drawing.root.height;
  const nearest = shown.filter((item) => !item.open).reduce((a, b) => (Math.abs(b.y - y) < Math.abs(a.y - y) ? b : a));
  centreOn({ ...nearest, y }, camera.scale);
}

// In a notebook, the wheel scrolls the notebook, except from a click on the graph until the pointer leaves it.
const framed = window !== window.top;
let ownsWheel;
function takeWheel(take) {
  ownsWheel = take || !framed;
  showHint();
}

function showHint() {
  const opening = state.drawing?.items.find((item) => item.opens);
  byId("hint").textContent = (ownsWheel ? "Drag or scroll to pan, Ctrl + scroll to zoom" : "Drag to pan, or click here and scroll")
    + (opening ? `. Double-click a ${"delegate" in opening ? "delegate" : "loop or branch"} to open it` : "");
}

graph.addEventListener("pointerdown", () => takeWheel(true));
graph.parentElement.onpointerleave = () => takeWheel(false);
graph.addEventListener("wheel", (event) => {
  if (event.ctrlKey || event.metaKey) {
    const { left, top } = graph.getBoundingClientRect();
    event.preventDefault();
    return zoom(Math.exp(-clamp(event.deltaY, -30, 30) / 100), event.clientX - left, event.clientY - top);
  }
  // Scrolling stops at the graph's ends, and the wheel then goes back to the page around it.
  const { width, height } = state.drawing.root;
  const along = (at, by, length, room) => clamp(at - by, Math.min(at, room / 2 - length * camera.scale), Math.max(at, room / 2));
  const [x, y] = [along(camera.x, event.deltaX, width, graph.clientWidth), along(camera.y, event.deltaY, height, graph.clientHeight)];
  if (!ownsWheel || (x === camera.x && y === camera.y)) return;
  event.preventDefault();
  moveTo(x, y);
}, { passive: false });
dragging(graph, (event, x, y) => moveTo(x, y));
dragging(overview, moveAlong);
overview.onclick = moveAlong;
plot.onpointermove = (event) => showReading(stepUnder(event));
plot.onpointerleave = () => showReading(null);
plot.onclick = (event) => showStep(stepUnder(event));

byId("zoom-in").onclick = () => zoom(1.4);
byId("zoom-out").onclick = () => zoom(1 / 1.4);
byId("fit").onclick = () => fit(SMALLEST_FIT);
byId("fold-all").onclick = () => refold(() => foldAll(state.drawing));
byId("open-all").onclick = () => refold(() => state.drawing.items.filter(isBlock).forEach((block) => (block.open = true)));
for (const colour of ["kind", "cost", "sram", "flash", "error"]) byId(`by-${colour}`).onclick = () => colourBy(colour);
byId("variants").onchange = (event) => changeVariant(data.views[event.target.selectedIndex]);
byId("drawings").onchange = (event) => draw(state.view.drawings[event.target.selectedIndex]);
search.oninput = () => find(search.value);
// A button that kept the focus after a click would take the next Enter, which is the search's.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();
document.onkeydown = (event) => {
  if (event.key === "Enter" && !event.target.closest("button, select")) step(event.shiftKey ? -1 : 1);
  if (event.key === "Escape") select(null);
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.focus();
  search.select();
};

document.title = `${data.title} · tosakit`;
byId("title").textContent = data.title;
filled(byId("variants"), data.views.map(({ variant }) => new Option(typeof variant === "string" ? `variant ${variant}` : "the example")));
byId("variants").hidden = data.views.length < 2;
takeWheel(false);
showView(data.views[0]);

// A frame may have no size when its page starts.
let size = [graph.clientWidth, graph.clientHeight];
new ResizeObserver(() => {
  const [width, height] = size;
  size = [graph.clientWidth, graph.clientHeight];
  if (camera.moved) look(camera.x + (size[0] - width) / 2, camera.y + (size[1] - height) / 2);
  else fit(camera.least);
}).observe(graph.parentElement);
