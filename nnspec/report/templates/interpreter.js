// Runs an exported inference graph on one row. Like `predict`, it rounds each node's value to float32.

const EXP_LIMIT = 30;

const computeSigmoid = x => 1 / (1 + Math.exp(-x));

// Abramowitz and Stegun, formula 7.1.26, whose absolute error is below 1.5e-7.
function computeNormalCdf(x) {
  const t = 1 / (1 + (0.3275911 * Math.abs(x)) / Math.SQRT2);
  const coefficients = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592];
  const tail = (coefficients.reduce((sum, term) => (sum + term) * t, 0) * Math.exp((-x * x) / 2)) / 2;
  return x < 0 ? tail : 1 - tail;
}

const clip = (x, lower, upper) => Math.min(Math.max(x, lower), upper);
const mapElements = compute => (_, x) => x.map(compute);

// Each rule takes the operator's fields and then its inputs. All arrays are flat.
const OPERATORS = {
  Impute: ({ fill }, x) => x.map((value, i) => value ?? fill[i]),
  Standardize: ({ shift, gain }, x) => x.map((value, i) => (value - shift[i]) * gain[i]),
  PiecewiseLinear: ({ columns, starts, slopes }, x) =>
    columns.map((column, i) => clip((x[column] - starts[i]) * slopes[i], 0, 1)),
  MissingIndicator: ({ columns }, x) => columns.map(column => Number(x[column] === null)),
  OneHot: ({ columns, codes, unknown_codes, priors }, x) =>
    columns.map((column, i) => (x[column] <= unknown_codes[i] ? priors[i] : Number(x[column] === codes[i]))),
  Dense: ({ weights, bias }, x) =>
    bias.map((offset, unit) => {
      const addProduct = (sum, value, i) => Math.fround(sum + value * weights[i * bias.length + unit]);
      return x.reduce(addProduct, 0) + offset;
    }),
  Add: (_, ...inputs) => inputs.reduce((sums, x) => sums.map((sum, i) => sum + x[i])),
  Concat: (_, ...inputs) => [].concat(...inputs),
  Slice: ({ start, stop }, x) => x.slice(start, stop),
  Minimum: (_, x, y) => x.map((value, i) => Math.min(value, y[i])),
  Maximum: (_, x, y) => x.map((value, i) => Math.max(value, y[i])),
  LeakyRelu: ({ negative_slope }, x) => x.map(value => (value >= 0 ? value : negative_slope * value)),
  Step: ({ negative_value }, x) => x.map(value => (value >= 0 ? 1 : negative_value)),
  Softmax(_, x) {
    const maximum = Math.max(...x);
    const exponentials = x.map(value => Math.exp(value - maximum));
    const total = exponentials.reduce((sum, value) => sum + value);
    return exponentials.map(value => value / total);
  },
  sigmoid: mapElements(computeSigmoid),
  tanh: mapElements(Math.tanh),
  elu: mapElements(x => (x > 0 ? x : Math.expm1(x))),
  gelu: mapElements(x => x * computeNormalCdf(x)),
  silu: mapElements(x => x * computeSigmoid(x)),
  softplus: mapElements(x => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)))),
  exp: mapElements(x => Math.exp(clip(x, -EXP_LIMIT, EXP_LIMIT))),
};

// Returns the graph's arrays, which are an affine function of the sliders' values.
function computeArrays({ offsets, sliders }, sliderValues) {
  const arrays = structuredClone(offsets);
  sliders.forEach(({ terms }, index) => {
    for (const [name, position, factor] of terms) arrays[name][position] += factor * sliderValues[index];
  });
  return new Map(Object.entries(arrays).map(([name, array]) => [name, array.map(Math.fround)]));
}

// Returns a function from a row's `{numbers, codes}` to each output's `{logits, values, classIndex}`.
function createPredictor(network, sliderValues) {
  const arrays = computeArrays(network, sliderValues);
  const bindField = ([key, value]) => [key, typeof value === "string" ? arrays.get(value) : value];
  const nodes = network.nodes.map(node => ({
    ...node,
    fields: Object.fromEntries(Object.entries(node.fields).map(bindField)),
  }));
  return ({ numbers, codes }) => {
    const values = new Map([["numbers", numbers], ["codes", codes]]);
    for (const { name, op, fields, inputs } of nodes) {
      values.set(name, OPERATORS[op](fields, ...inputs.map(input => values.get(input))).map(Math.fround));
    }
    return network.outputs.map(({ start, stop, cutoff, center, scale }) => {
      const logits = values.get("logits").slice(start, stop);
      return {
        logits,
        values: values.get("predictions").slice(start, stop).map((value, i) => value * scale[i] + center[i]),
        classIndex: logits.length === 1 ? Number(logits[0] >= cutoff) : logits.indexOf(Math.max(...logits)),
      };
    });
  };
}
