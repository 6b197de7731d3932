// Carries the user's place from one variant to another. Their items differ, so they go by name.

// The same name may come several times, as for a module that runs twice, so each is numbered.
function itemsByName(drawing) {
  const seen = new Map();
  return new Map(drawing.items.map((item) => {
    const name = JSON.stringify(isBlock(item) ? item.path : [item.op, item.layer, item.origins?.[0]?.[0] ?? ("delegate" in item ? item.delegate : item.label)]);
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${seen.get(name)} ${name}`, item];
  }));
}

const onScreen = (item) => [camera.x + (item.x + item.width / 2) * camera.scale, camera.y + item.y * camera.scale];

function changeVariant(view) {
  const { drawing, selected } = state, { scale } = camera, position = state.view.drawings.indexOf(drawing);
  const offCentre = (item) => Math.hypot(onScreen(item)[0] - graph.clientWidth / 2, onScreen(item)[1] - graph.clientHeight / 2);
  const nearest = shown.toSorted((a, b) => offCentre(a) - offCentre(b)).map((item) => [item, onScreen(item)]);
  const anchors = [...nearest.filter(([item]) => item === selected), ...nearest];
  showView(view, position);
  const now = itemsByName(state.drawing);
  const twins = new Map([...itemsByName(drawing)].map(([name, item]) => [item, now.get(name)]));
  for (const [item, twin] of twins) if (twin && isBlock(item)) twin.open = item.open;
  keepOpenBlocks();
  render();
  // An operator that this variant lacks gives way to the module around it.
  select((selected && [selected, ...around(selected)].map((item) => twins.get(item)).find(Boolean)) ?? null);
  const visible = new Set(shown), [anchor, [x, y] = []] = anchors.find(([item]) => visible.has(twins.get(item))) ?? [];
  const twin = twins.get(anchor);
  if (twin) moveTo(x - (twin.x + twin.width / 2) * scale, y - twin.y * scale, scale);
  else fit(READABLE_SCALE);
}
