// Finds items by any of the text that the graph or the details show of them.

const search = byId("search");
let hits = [], hitIndex = 0, matched = new Set(), holders = new Set();

// A folded block is marked if it holds a match.
const isHit = (item) => matched.has(item) || (!item.open && holders.has(item));

function textOf(item) {
  const parts = isBlock(item)
    ? [item.label, item.kind, item.widths]
    : [item.op, item.label, item.type, Object.entries(item.facts ?? {}), item.origins, item.constants, item.fault];
  return (item.text ??= tight(parts.flat(2).join("\n").toLowerCase()));
}

// How well a word names a block: by its path, as the start of its path, or by its label.
// A list of modules has no block of its own, so its name finds the outermost blocks in it.
function exactness(item, word) {
  if (!isBlock(item)) return 0;
  const isUnder = (block) => `${block.path}.`.toLowerCase().startsWith(`${word}.`);
  if (item.path.toLowerCase() === word) return 3;
  return isUnder(item) && !(item.block.path && isUnder(item.block)) ? 2 : Number(item.label.toLowerCase() === word);
}

// A word that is the name of an operator finds that operator, and not all that mention it.
function matches(query) {
  const words = tight(query.toLowerCase()).split(/\s+/).filter(Boolean);
  const items = words.length ? state.view.drawings.flatMap((drawing) => drawing.items) : [];
  const operators = new Set(items.map((item) => item.op?.toLowerCase()));
  const has = (item, word) => {
    if (exactness(item, word)) return true;
    if (!operators.has(word)) return textOf(item).includes(word);
    return item.op?.toLowerCase() === word || (item.family === "port" && item.label.toLowerCase() === word);
  };
  const found = items.filter((item) => words.every((word) => has(item, word)));
  // A module that matches stands for the operators in it.
  const modules = new Set(found.filter(isBlock));
  const byName = words.some((word) => operators.has(word));
  const rank = (item) => (item.drawing === state.drawing ? 0 : 2) + (isBlock(item) === byName ? 1 : 0) - (words.length === 1 ? 4 * exactness(item, words[0]) : 0);
  return found.filter((item) => byName || isBlock(item) || !modules.has(item.block)).sort((a, b) => rank(a) - rank(b));
}

function markMatches(query) {
  search.value = query;
  hits = matches(query);
  [hitIndex, matched, holders] = [0, new Set(hits), new Set(hits.flatMap(around))];
  paint();
  showCount();
}

function find(query) {
  markMatches(query);
  step(0);
}

function showCount() {
  byId("found").textContent = hits.length ? `${hitIndex + 1} of ${hits.length}` : search.value.trim() ? "no match" : "";
}

function step(by) {
  if (!hits.length) return;
  hitIndex = (hitIndex + by + hits.length) % hits.length;
  showCount();
  reveal(hits[hitIndex]);
}
