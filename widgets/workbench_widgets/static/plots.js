// Heatmaps, thumbnails and lines. Each draws into a box of a known width, and may give it a `tipAt(x, y)`.
// Cells are a hue at some opacity and axes use currentColor, so nothing is drawn again when the theme changes.
const BLUE = [31, 119, 212];
const RED = [222, 76, 28];
const CHARACTER = 6.6; // pixels, in a label

const numbers = (Type, view) => new Type(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
const short = (x) => (Math.abs(x) >= 1e6 || (x && Math.abs(x) < 1e-3) ? Number(x.toPrecision(3)).toExponential() : String(Number(x.toPrecision(Math.abs(x) >= 1000 ? 6 : 3))));
const clipped = (text, most) => ([...text].length > most ? [...text].slice(0, most - 1).join("") + "…" : text);
const longest = (labels, most) => Math.min(most, labels.reduce((size, label) => Math.max(size, label.length), 1));

function shape(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

// Where several values share a pixel, it shows the largest magnitude, so that a lone peak stays visible.
// The canvas's `shown` has the index of that value for each pixel.
function painted(values, rows, columns, limit, width, height) {
  const canvas = document.createElement("canvas");
  const across = (canvas.width = Math.min(columns, Math.ceil(width)));
  const down = (canvas.height = Math.min(rows, Math.ceil(height)));
  const peaks = new Float32Array(across * down).fill(NaN);
  const shown = (canvas.shown = new Uint32Array(across * down));
  for (let row = 0; row < rows; row++) {
    const line = Math.floor((row * down) / rows) * across;
    for (let column = 0; column < columns; column++) {
      const value = values[row * columns + column];
      const at = line + Math.floor((column * across) / columns);
      if (peaks[at] === peaks[at] && !(Math.abs(value) > Math.abs(peaks[at]))) continue;
      peaks[at] = value;
      shown[at] = row * columns + column;
    }
  }
  const image = new ImageData(across, down);
  const hasNegative = peaks.some((value) => value < 0) || limit < 0;
  peaks.forEach((value, at) => {
    const colour = value !== value ? [128, 128, 128] : hasNegative && value > 0 ? RED : BLUE;
    for (let channel = 0; channel < 3; channel++) image.data[4 * at + channel] = colour[channel];
    image.data[4 * at + 3] = value !== value ? 38 : 255 * Math.abs(value / limit);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function tile(box, { values, rows, columns }) {
  box.replaceChildren(painted(numbers(Uint8Array, values), rows, columns, 255, columns, rows));
}

// The index in the kernel's array of the value at `at` along an axis, in the line `line` of the other axis.
function indexAlong(axis) {
  const places = axis.places && numbers(Uint32Array, axis.places);
  return (at, line) => (places ? places[line * axis.labels.length + at] : axis.first + at);
}

function grid(box, spec, room) {
  const { down, across, texts } = spec;
  const [rows, columns, values] = [down.labels.length, across.labels.length, numbers(Float32Array, spec.values)];
  const left = Math.ceil(26 + CHARACTER * longest(down.labels, 16));
  const bottom = 26 + (across.words ? 0.77 * CHARACTER * longest(across.labels, 14) + 6 : 14);
  let width = Math.min(room - left - 8, columns * (texts ? 76 : spec.square ? 30 : 44));
  if (texts) width = Math.max(width, columns * 56);
  const height = texts ? rows * 20 : spec.square ? Math.min(width, 560) * (rows / columns) : Math.min(rows * 24, spec.height);
  if (spec.square) width = Math.min(width, 560);
  const [cellWidth, cellHeight] = [width / columns, height / rows];

  const canvas = painted(values, rows, columns, spec.signed ? -spec.limit : spec.limit, width, height);
  Object.assign(canvas.style, { left: `${left}px`, width: `${width}px`, height: `${height}px`, opacity: texts ? 0.7 : 1 });
  const sheet = Object.assign(document.createElement("div"), { className: "wb-sheet" });
  sheet.append(canvas);
  box.replaceChildren(sheet);
  const margin = shape(sheet, "svg", { width: left, height: height + (texts ? bottom : 0), class: "wb-margin" }); // it stays while the cells scroll
  const svg = shape(sheet, "svg", { width: width + 8, height: height + bottom });
  const every = (size, least) => (size >= least ? 1 : ticks(0, (10 * least) / size, 10).find((tick) => tick >= least / size));
  for (let row = 0; row < rows; row += every(cellHeight, 13)) {
    shape(margin, "text", { x: left - 5, y: Math.max(9, (row + 0.5) * cellHeight + 4), "text-anchor": "end" }, clipped(down.labels[row], 16));
  }
  for (let column = 0; column < columns; column += every(cellWidth, across.words ? 16 : 12 + CHARACTER * longest(across.labels, 9))) {
    const place = `translate(${(column + 0.5) * cellWidth + 3 * across.words}, ${height + (across.words ? 9 : 14)})`;
    const style = across.words ? { transform: `${place} rotate(-50)`, "text-anchor": "end" } : { transform: place, "text-anchor": "middle" };
    shape(svg, "text", style, clipped(across.labels[column], 14));
  }
  texts?.forEach((text, at) => {
    const place = { x: ((at % columns) + 0.5) * cellWidth, y: (Math.floor(at / columns) + 0.5) * cellHeight + 4 };
    shape(svg, "text", { ...place, class: "wb-cell", "text-anchor": "middle" }, clipped(text, Math.floor(cellWidth / 6.2)));
  });
  shape(svg, "rect", { x: 0, y: 0.5, width, height, class: "wb-frame" });
  titles(svg, spec, width - Math.min(width, room - left) / 2, height + bottom - 4, height / 2, margin);
  box.scrollLeft = box.scrollWidth; // a lens that does not fit shows its last layers

  const outline = (row, column, style) =>
    shape(svg, "rect", {
      x: (column ?? 0) * cellWidth,
      y: (row ?? 0) * cellHeight,
      width: column === null ? width : cellWidth,
      height: row === null ? height : cellHeight,
      class: style,
    });
  if (down.marked !== null || across.marked !== null) outline(down.marked, across.marked, "wb-marked");
  const [rowOf, columnOf] = [down, across].map(indexAlong);
  const under = (x, y) => {
    if (x - box.scrollLeft < left || x >= left + width || y < 0 || y >= height) return null;
    const at = canvas.shown[Math.floor((y / height) * canvas.height) * canvas.width + Math.floor(((x - left) / width) * canvas.width)];
    const [row, column] = [Math.floor(at / columns), at % columns];
    return { at, row, column, indices: [rowOf(row, column), columnOf(column, row)] };
  };
  const isMerged = down.places || across.places || canvas.shown.length < values.length;
  let pointed;
  box.cellAt = (x, y) => under(x, y)?.indices;
  box.tipAt = (x, y) => {
    pointed?.remove();
    const cell = under(x, y);
    if (!cell) return "";
    pointed = outline(cell.row, cell.column, "wb-pointed");
    const [row, column] = [down, across].map((axis, at) => axis.names?.[cell.indices[at]] ?? cell.indices[at]);
    const value = values[cell.at];
    const told = `${spec.label}: ${value === value ? short(value) : "none"}`;
    const merged = isMerged && "(the furthest from zero of the values that share this spot)";
    return [`${spec.yTitle}: ${row}`, `${spec.xTitle}: ${column}`, texts?.[cell.at], told, merged].filter(Boolean).join("\n");
  };
}

function ticks(low, high, count) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

function titles(svg, { xTitle, yTitle }, x, bottom, y, margin = svg) {
  shape(svg, "text", { x, y: bottom, "text-anchor": "middle" }, xTitle);
  shape(margin, "text", { transform: `translate(11, ${y}) rotate(-90)`, "text-anchor": "middle" }, yTitle);
}

function lines(box, spec, room) {
  const scaled = spec.log ? Math.log10 : (y) => y;
  const all = spec.lines.map((line) => ({ ...line, x: numbers(Float64Array, line.x), y: numbers(Float64Array, line.y) }));
  const range = (some, of) => {
    let [low, high] = [Infinity, -Infinity];
    for (const line of some) for (const value of of(line)) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    const margin = high - low > 1e-9 * Math.abs(high) ? 0 : Math.abs(high) / 10 || 1;
    return low > high ? [0, 1] : [low - margin, high + margin];
  };
  const sound = all.filter((line) => !line.diverged); // a run's climb to infinity would flatten all the others
  const [[x0, x1], [y0, y1]] = [range(all, (line) => line.x), range(sound.length ? sound : all, (line) => line.y.map(scaled))];
  const decades = ticks(y0, y1, 5).filter(Number.isInteger).map((power) => 10 ** power);
  const levels = !spec.log ? ticks(y0, y1, 5) : decades.length > 1 ? decades : ticks(10 ** y0, 10 ** y1, 6);
  const levelLabels = levels.map((level) => (Math.abs(level) >= 1e6 || Math.abs(level) < 1e-3 ? short(level) : String(level)));
  const left = (spec.yTitle ? 26 : 10) + CHARACTER * longest(levelLabels, 12);
  const [width, height] = [room - left - 16, spec.height];
  const across = (x) => left + ((x - x0) / (x1 - x0)) * width;
  const down = (y) => 6 + (1 - (scaled(y) - y0) / (y1 - y0)) * (height - 12);

  box.replaceChildren();
  const svg = shape(box, "svg", { width: room, height: height + 34 });
  levels.forEach((level, at) => {
    shape(svg, "line", { x1: left, x2: left + width, y1: down(level), y2: down(level), class: "wb-frame" });
    shape(svg, "text", { x: left - 5, y: down(level) + 4, "text-anchor": "end" }, levelLabels[at]);
  });
  for (const x of ticks(x0, x1, width / 70).filter((x) => !spec.whole || Number.isInteger(x))) {
    shape(svg, "text", { x: across(x), y: height + 13, "text-anchor": "middle" }, spec.xLabels ? clipped(spec.xLabels[x], 10) : String(x));
  }
  titles(svg, spec, left + width / 2, height + 29, height / 2);
  const points = [];
  const frame = shape(svg, "svg", { width: room, height }); // cuts off what leaves the range
  for (const line of all) {
    const own = [...line.x].map((x, at) => [across(x), down(line.y[at]), line, at]).filter(([, y]) => Number.isFinite(y));
    for (const point of own) point[1] = Math.max(-1e5, Math.min(1e5, point[1])); // browsers drop far larger ones
    const style = { stroke: line.colour, "stroke-dasharray": line.dashes, opacity: line.faint ? 0.25 : 1, class: "wb-line" };
    const isJoined = (at) => Number.isFinite(line.y[at]); // a NaN breaks the line
    shape(frame, "path", { d: own.map(([x, y, , at]) => `${isJoined(at - 1) ? "L" : "M"}${x.toFixed(1)},${y.toFixed(1)}`).join(""), ...style });
    const dots = line.faint ? [] : own.filter(([, , , at]) => own.length < 20 || !(isJoined(at - 1) || isJoined(at + 1)));
    for (const [cx, cy] of dots) shape(frame, "circle", { cx, cy, r: 2.5, fill: line.colour });
    points.push(own);
  }
  let pointed;
  box.tipAt = (x, y) => {
    pointed?.remove();
    const distance = (point) => Math.hypot(3 * (point[0] - x), point[1] - y);
    const nearest = points.flat().reduce((best, point) => (best && distance(best) <= distance(point) ? best : point), null);
    if (!nearest || x < left - 8 || y > height) return "";
    const [cx, cy, line, at] = nearest;
    pointed = shape(svg, "circle", { cx, cy, r: 4, class: "wb-pointed" });
    const where = spec.xLabels?.[line.x[at]] ?? (spec.whole ? line.x[at] : short(line.x[at]));
    return `${line.label ? `${line.label}\n` : ""}${spec.xTitle}: ${where}\n${spec.yTitle || "value"}: ${short(line.y[at])}`;
  };
}

const PLOTS = { grid, lines, tile };
