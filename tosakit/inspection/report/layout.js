// Lays out the open blocks in rows, from the inside out. It runs again whenever one opens or folds.

const BOX = { width: 236, height: 44 }, FRAME = { side: 14, top: 46, bottom: 12 };
const ROW_GAP = 18, BOX_GAP = 18, LANE_GAP = 10, SWEEPS = 4;

// Gives an item its `width` and `height`. An open block also gets its `edges`, and its children
// their `left` and `top` within it.
function measure(item) {
  if (!item.open) return Object.assign(item, BOX);
  item.children.forEach(measure);
  const { rows, routes } = inRows([item.entry, ...item.children, item.exit].filter(Boolean));
  order(rows);
  align(rows);
  const cells = rows.flat();
  const start = -largest(cells.map((cell) => cell.width / 2 - cell.x), -Infinity);
  const span = largest(cells.map((cell) => cell.x + cell.width / 2 - start));
  item.width = Math.max(span, BOX.width) + 2 * FRAME.side;
  let top = item.block ? FRAME.top : 0;
  for (const row of rows) {
    const bottom = top + largest(row.map((cell) => cell.item?.height ?? 0));
    for (const cell of row) {
      Object.assign(cell, { x: cell.x - start + FRAME.side, top, bottom });
      if (cell.item) Object.assign(cell.item, { left: cell.x - cell.width / 2, top });
    }
    // Edges that run far sideways need more height to be told apart.
    const reach = largest(row.flatMap((cell) => cell.below.map((next) => Math.abs(next.x - start + FRAME.side - cell.x))));
    top = bottom + (row === rows.at(-1) ? 0 : ROW_GAP + Math.min(reach / 16, 2 * ROW_GAP));
  }
  item.height = top + (item.block ? FRAME.bottom : 0);
  item.edges = routes.map(({ from, to, lanes }) => ({ from: from.item, to: to.item, d: curve(from, lanes, to) }));
}

// A cell holds an item, or is a lane for an edge that passes its row. The edges from one item share lanes.
function inRows(items) {
  const cells = new Map(items.map((item) => [item, { item, width: item.width, row: 0, readers: [], above: [], below: [] }]));
  for (const cell of cells.values()) {
    cell.sources = [...(cell.item.sources ?? [])].map((source) => cells.get(source));
    cell.waiting = cell.sources.length;
    for (const source of cell.sources) source.readers.push(cell);
  }
  const sorted = [...cells.values()].filter((cell) => !cell.waiting);
  for (const cell of sorted) {
    for (const reader of cell.readers) {
      reader.row = Math.max(reader.row, cell.row + 1);
      if (!--reader.waiting) sorted.push(reader);
    }
  }
  // A side branch that starts from nothing, such as a mask's, moves down to just above its reader.
  for (const cell of sorted) cell.loose = !cell.item.side && cell.sources.every((source) => source.loose && source.readers.length === 1);
  for (const cell of sorted.toReversed()) {
    if (cell.loose && cell.readers.length) cell.row = -largest(cell.readers.map((reader) => -reader.row), -Infinity) - 1;
  }
  const exit = cells.get(items.at(-1));
  if (exit.item.side) exit.row = largest(sorted.filter((cell) => cell !== exit).map((cell) => cell.row)) + 1;
  const rows = [], routes = [];
  const join = (upper, lower) => (upper.below.push(lower), lower.above.push(upper));
  for (const from of cells.values()) {
    (rows[from.row] ??= []).push(from);
    const trunk = [from], last = largest(from.readers.map((reader) => reader.row));
    for (let row = from.row + 1; row < last; row++) {
      const lane = { width: 0, above: [], below: [] };
      (rows[row] ??= []).push(lane);
      join(trunk.at(-1), lane);
      trunk.push(lane);
    }
    for (const to of from.readers) {
      join(trunk[to.row - from.row - 1], to);
      routes.push({ from, to, lanes: trunk.slice(1, to.row - from.row) });
    }
  }
  return { rows: rows.filter(Boolean), routes };
}

const mean = (numbers) => sum(numbers) / numbers.length;

// Sorts each row by where its cells' neighbours are, which removes most crossings.
function order(rows) {
  const number = (row) => row.forEach((cell, index) => (cell.x = index - row.length / 2));
  rows.forEach(number);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, sequence] = sweep % 2 ? ["below", rows.toReversed()] : ["above", rows];
    for (const row of sequence) {
      for (const cell of row) cell.wish = cell[side].length ? mean(cell[side].map(({ x }) => x)) : cell.x;
      number(row.sort((a, b) => a.wish - b.wish));
    }
  }
}

// Moves each cell as near to its neighbours as the others in its row allow.
function align(rows) {
  for (const cell of rows.flat()) cell.x = 0;
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, sequence] = sweep % 2 ? ["below", rows.toReversed()] : ["above", rows];
    for (const row of sequence) {
      for (const cell of row) {
        // Boxes follow boxes and lanes follow lanes, so that both run straight.
        const alike = cell[side].filter((other) => !other.item === !cell.item);
        const followed = alike.length ? alike : cell[side];
        cell.wish = followed.length ? mean(followed.map(({ x }) => x)) : cell.x;
        cell.weight = cell.item && alike.length ? 1 : 0.01;
      }
      pack(row);
    }
  }
}

// Cells whose wishes collide are pooled, and each pool moves as one to the mean of its wishes.
function pack(row) {
  const pools = [];
  let offset = 0;
  row.forEach((cell, index) => {
    const before = row[index - 1];
    if (before) offset += (before.width + cell.width) / 2 + (before.item || cell.item ? BOX_GAP : LANE_GAP);
    cell.offset = offset;
    const pool = { first: index, weight: cell.weight, x: cell.wish - offset };
    while (pools.length && pools.at(-1).x >= pool.x) {
      const last = pools.pop(), weight = last.weight + pool.weight;
      Object.assign(pool, { first: last.first, weight, x: (last.x * last.weight + pool.x * pool.weight) / weight });
    }
    pools.push(pool);
  });
  pools.forEach((pool, index) => {
    for (const cell of row.slice(pool.first, pools[index + 1]?.first)) cell.x = pool.x + cell.offset;
  });
}

function curve(from, lanes, to) {
  // An edge meets a box on the side that it comes from.
  const towards = (cell, x) => cell.x + clamp((x - cell.x) / 2, -cell.width / 3, cell.width / 3);
  let x = towards(from, (lanes[0] ?? to).x), y = from.bottom;
  let path = `M${x},${from.top + from.item.height}V${y}`;
  const end = { x: towards(to, (lanes.at(-1) ?? from).x), top: to.top, bottom: to.top };
  for (const next of [...lanes, end]) {
    const middle = (y + next.top) / 2;
    path += `C${x},${middle} ${next.x},${middle} ${next.x},${next.top}V${next.bottom}`;
    [x, y] = [next.x, next.bottom];
  }
  return path;
}
