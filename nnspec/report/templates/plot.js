// Draws the explorer's plot of the first output as SVG: regions over two inputs, or curves along one.

const PLOT = { width: 330, height: 290, left: 58, right: 318, top: 8, bottom: 248 };
const GRID_SIZE = 64, CURVE_SIZE = 260, BAND_COUNT = 8, MAX_LARGE_MARKERS = 40;

const formatNumber = (value, digits = 4) => String(Number(value.toPrecision(digits)));
const interpolate = ([lower, upper], fraction) => lower + fraction * (upper - lower);
const toFraction = ([lower, upper], value) => (value - lower) / (upper - lower || 1);
const toX = fraction => interpolate([PLOT.left, PLOT.right], fraction).toFixed(1);
const toY = fraction => interpolate([PLOT.bottom, PLOT.top], clip(fraction, 0, 1)).toFixed(1);
const getExtent = values => [Math.min(...values), Math.max(...values)];
const listIndices = length => Array.from({ length }, (_, index) => index);

function createShape(tag, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

// Returns the plot, and a `[color, opacity, label]` for each entry of its legend.
function drawPlot(plot, output, predict) {
  const predictAt = (...fractions) => {
    const numbers = [...plot.base.numbers];
    plot.axes.forEach(({ index, range, offset }, axis) => {
      numbers[index] = Math.fround(interpolate(range, fractions[axis]) - offset);
    });
    return predict({ numbers, codes: plot.base.codes })[0];
  };
  const { shapes, legend, yAxis } = (plot.axes.length === 2 ? drawPlane : drawCurves)(plot, output, predictAt);
  const label = `${output.name} against ${plot.axes.map(axis => axis.label).join(" and ")}`;
  const svg = createShape("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label });
  svg.append(...shapes, ...drawAxes(plot.axes[0], yAxis));
  return { svg, legend };
}

function drawAxes(xAxis, yAxis) {
  const { left, right, top, bottom } = PLOT;
  const drawText = (x, y, anchor, text, extra) => createShape("text", { x, y, "text-anchor": anchor, ...extra }, text);
  return [
    createShape("rect", { class: "frame", x: left, y: top, width: right - left, height: bottom - top }),
    ...xAxis.ticks.map(([value, text]) => drawText(toX(toFraction(xAxis.range, value)), bottom + 15, "middle", text)),
    ...yAxis.ticks.map(([value, text]) => drawText(left - 5, toY(toFraction(yAxis.range, value)), "end", text, { dy: 4 })),
    drawText((left + right) / 2, bottom + 35, "middle", xAxis.label, { class: "label" }),
    drawText(-(top + bottom) / 2, 11, "middle", yAxis.label, { class: "label", transform: "rotate(-90)" }),
  ];
}

// Draws a training row. Even classes are circles and odd ones squares, so that color is not the only sign.
function drawRow(plot, xFraction, yFraction, classIndex) {
  const radius = plot.rows.length <= MAX_LARGE_MARKERS ? 5 : 2.5, size = 2 * radius;
  const box = { x: toX(xFraction) - radius, y: toY(yFraction) - radius, width: size, height: size };
  const fill = plot.colors[classIndex] ?? "gray";
  return createShape("rect", { class: "row", ...box, rx: classIndex % 2 === 1 ? 0 : radius, fill });
}

function drawCurves(plot, output, predictAt) {
  const fractions = listIndices(CURVE_SIZE + 1).map(index => index / CURVE_SIZE);
  const isClassifier = plot.classes.length > 0, isThreshold = isClassifier && output.isThreshold;
  const samples = fractions.map(x => predictAt(x)).map(sample => (isThreshold ? [sample.classIndex] : sample.values));
  const rows = output.labels.length === 1 ? plot.rows : [];
  // The axis keeps the extent of the first drawing, so that a change of the weights moves the curve.
  plot.firstExtent ??= isClassifier ? [0, 1] : getExtent([...samples.flat(), ...rows.map(row => row[1])]);
  const [lower, upper] = getExtent([...plot.firstExtent, ...samples.flat()]);
  const margin = 0.06 * (upper - lower) || 1, range = [lower - margin, upper + margin];
  const shapes = rows.map(([x, y]) => drawRow(plot, toFraction(plot.axes[0].range, x), toFraction(range, y)));
  const colors = output.labels.map((_, unit) => plot.colors[unit % plot.colors.length]);
  colors.forEach((stroke, unit) => {
    const points = fractions.map((x, index) => `${toX(x)},${toY(toFraction(range, samples[index][unit]))}`);
    shapes.push(createShape("polyline", { class: "curve", stroke, points: points.join(" ") }));
  });
  const ticks = isThreshold
    ? plot.classes.map((label, index) => [index, label])
    : [lower, (lower + upper) / 2, upper].map(value => [value, formatNumber(value, 3)]);
  const name = output.labels.length === 1 ? output.labels[0] : output.name;
  const legend = colors.length > 1 ? output.labels.map((label, unit) => [colors[unit], 1, label]) : [];
  return { shapes, legend, yAxis: { label: isClassifier && !isThreshold ? `p(${name})` : name, range, ticks } };
}

function drawPlane(plot, output, predictAt) {
  const indices = listIndices(GRID_SIZE + 1), [xAxis, yAxis] = plot.axes;
  const grid = indices.map(y => indices.map(x => predictAt(x / GRID_SIZE, y / GRID_SIZE)));
  const drawRows = getClass =>
    plot.rows.map(([x, y, target]) => drawRow(plot, toFraction(xAxis.range, x), toFraction(yAxis.range, y), getClass(target)));
  if (plot.classes.length) {
    const legend = plot.classes.map((label, index) => [plot.colors[index], 0.3, `${output.name} = ${label}`]);
    const regions = drawRegions(grid.map(row => row.map(sample => sample.classIndex)), legend);
    return { shapes: [...regions, drawBoundary(grid, output), ...drawRows(target => target)], legend, yAxis };
  }
  const extent = getExtent(grid.flat().map(sample => sample.values[0]));
  const getBand = sample => Math.min(Math.floor(toFraction(extent, sample.values[0]) * BAND_COUNT), BAND_COUNT - 1);
  const bands = listIndices(BAND_COUNT).map(band => [plot.colors[0], 0.06 + (0.7 * band) / BAND_COUNT]);
  const legend = [bands[0], bands.at(-1)].map((band, end) => [...band, `${output.labels[0]} = ${formatNumber(extent[end])}`]);
  return { shapes: [...drawRegions(grid.map(row => row.map(getBand)), bands), ...drawRows(() => -1)], legend, yAxis };
}

// Fills the cell around each grid point in the style of its region, as one path for each region.
function drawRegions(regions, styles) {
  const paths = styles.map(() => ""), toEdge = index => clip((index - 0.5) / GRID_SIZE, 0, 1);
  regions.forEach((row, y) => {
    for (let start = 0, stop = 1; start < row.length; stop++) {
      if (row[stop] === row[start]) continue;
      paths[row[start]] += `M${toX(toEdge(start))} ${toY(toEdge(y))}H${toX(toEdge(stop))}V${toY(toEdge(y + 1))}H${toX(toEdge(start))}Z`;
      start = stop;
    }
  });
  return styles.map(([fill, opacity], index) => createShape("path", { class: "region", d: paths[index], fill, opacity }));
}

// Marching squares: the boundary crosses a cell's edge where the two classes' interpolated logits are equal.
function drawBoundary(grid, { cutoff }) {
  const getLogit = ({ logits }, index) => (logits.length === 1 ? [cutoff, logits[0]] : logits)[index];
  function findCrossing([x0, y0], [x1, y1]) {
    const ends = [grid[y0][x0], grid[y1][x1]], [first, second] = ends.map(end => end.classIndex);
    if (first === second) return [];
    const fraction = toFraction(ends.map(end => getLogit(end, first) - getLogit(end, second)), 0);
    return [`${toX(interpolate([x0, x1], fraction) / GRID_SIZE)} ${toY(interpolate([y0, y1], fraction) / GRID_SIZE)}`];
  }
  let path = "";
  for (const y of listIndices(GRID_SIZE)) {
    for (const x of listIndices(GRID_SIZE)) {
      const corners = [[x, y], [x + 1, y], [x + 1, y + 1], [x, y + 1]];
      const crossings = corners.flatMap((corner, index) => findCrossing(corner, corners[(index + 1) % 4]));
      if (crossings.length) path += `M${crossings.join("L")}`;
    }
  }
  return createShape("path", { class: "boundary", d: path });
}
