// A circuit, as the kernel has laid it out. The pointer lights a node's edges, or the one edge that is nearest to it.
const STEPS = 24; // straight pieces that stand in for a curve when the pointer's distance is measured
const NEAR = 5; // pixels

const signOf = (value) => (value > 0 ? "wb-positive" : "wb-negative");

function distanceTo(curve, x, y) {
  const along = (t, axis) => [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3].reduce((sum, weight, at) => sum + weight * curve[2 * at + axis], 0);
  let [least, x0, y0] = [Infinity, curve[0], curve[1]];
  if (y > curve[1] + NEAR || y < curve[7] - NEAR) return least;
  for (let step = 1; step <= STEPS; step++) {
    const [dx, dy] = [along(step / STEPS, 0) - x0, along(step / STEPS, 1) - y0];
    const share = Math.max(0, Math.min(1, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1)));
    least = Math.min(least, Math.hypot(x0 + share * dx - x, y0 + share * dy - y));
    [x0, y0] = [x0 + dx, y0 + dy];
  }
  return least;
}

PLOTS.graph = (box, spec, room) => {
  const [points, scores, widths, opacities] = [spec.curves, spec.scores, spec.widths, spec.opacities].map((view) => numbers(Float32Array, view));
  const ends = numbers(Uint32Array, spec.ends);
  const [width, height] = spec.nodeSize;
  const scale = Math.min(1.3, room / spec.width);
  box.replaceChildren();
  const svg = shape(box, "svg", { width: spec.width * scale, height: spec.height * scale, viewBox: `0 0 ${spec.width} ${spec.height}` });
  for (const [name, y] of spec.rows) shape(svg, "text", { x: 0, y: y + 4 }, name);
  const [all, lit, boxes] = ["wb-edges", "wb-lit", "wb-nodes"].map((style) => shape(svg, "g", { class: style }));
  const lines = Array.from(widths, (_, at) => ({ at, from: ends[2 * at], to: ends[2 * at + 1], curve: points.subarray(8 * at, 8 * at + 8) }));
  const edges = lines.slice(0, scores.length); // the rest link a KV head to its heads
  const draw = (parent, { at, curve }, least = 0) => {
    const sign = at < scores.length ? signOf(scores[at]) : "";
    const d = `M${curve.subarray(0, 2)}C${curve.subarray(2)}`;
    shape(parent, "path", { d, class: sign, "stroke-width": Math.max(widths[at], least), "stroke-opacity": Math.max(opacities[at], 0.8 * least) });
  };
  for (const line of lines) draw(all, line);
  const nodes = spec.nodes.map(({ name, label, rx, x, y, tint }) => {
    const group = shape(boxes, "g", { class: `wb-node ${signOf(tint)}`, transform: `translate(${x},${y})`, style: `--wb-share: ${Math.abs(tint)}` });
    group.classList.toggle("wb-chosen", name === spec.chosen);
    shape(group, "rect", { x: -width / 2, y: -height / 2, width, height, rx });
    shape(group, "text", { y: 3.5, "text-anchor": "middle" }, label);
    return group;
  });

  let shown = "";
  const light = (key, some, isAlone) => {
    if (key === shown) return;
    shown = key;
    lit.replaceChildren();
    for (const line of some) draw(lit, line, 1);
    const joined = new Set(some.flatMap(({ from, to }) => [from, to]));
    svg.classList.toggle("wb-lighting", isAlone && some.length > 0);
    nodes.forEach((group, at) => group.classList.toggle("wb-joined", joined.has(at)));
  };
  const nodeAt = (x, y) => spec.nodes.findIndex((node) => Math.abs(node.x - x / scale) <= width / 2 + 2 && Math.abs(node.y - y / scale) <= height / 2 + 2);
  const total = (some, way) => (some.length ? `\n${some.length} ${way}, together ${short(some.reduce((sum, { at }) => sum + scores[at], 0))}` : "");
  box.cellAt = (x, y) => (nodeAt(x, y) < 0 ? null : [spec.nodes[nodeAt(x, y)].name]);
  box.tipAt = (x, y) => {
    const at = nodeAt(x, y);
    box.style.cursor = at < 0 ? "" : "pointer";
    if (at >= 0) {
      light(`node ${at}`, lines.filter(({ from, to }) => from === at || to === at), true);
      return spec.nodes[at].name + total(edges.filter(({ to }) => to === at), "in") + total(edges.filter(({ from }) => from === at), "out");
    }
    let [nearest, least] = [null, NEAR];
    for (const edge of edges) {
      const distance = distanceTo(edge.curve, x / scale, y / scale) - widths[edge.at] / 2;
      if (distance <= least) [nearest, least] = [edge, distance];
    }
    light(nearest ? `edge ${nearest.at}` : "", nearest ? [nearest] : [], false);
    return nearest ? `${spec.nodes[nearest.from].name} → ${spec.receivers[nearest.at]}\n${spec.label}: ${short(scores[nearest.at])}` : "";
  };
};
