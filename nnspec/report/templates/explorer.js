// The explorer's controls. Users' text reaches the page only as text nodes.

const SLIDER_STEP_COUNT = 100;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// A vertical border follows the first `inputCount` columns.
function createTable([header, ...rows], inputCount) {
  const createRow = (tag, cells) => {
    const createCell = (text, index) => createElement(tag, { className: index === inputCount ? "first-output" : "" }, text);
    return createElement("tr", {}, ...cells.map(createCell));
  };
  const body = createElement("tbody", {}, ...rows.map(cells => createRow("td", cells)));
  const table = createElement("table", {}, createElement("thead", {}, createRow("th", header)), body);
  return createElement("div", { className: "scroll", tabIndex: 0 }, table);
}

// Returns a `[header, cell]` for each column of one output in the truth table.
function listOutputCells({ name, labels, classes, isThreshold }, { logits, values, classIndex }) {
  if (!classes) return labels.map((label, unit) => [label, formatNumber(values[unit])]);
  const predicted = [name, classes[classIndex]];
  if (isThreshold) return [predicted, [`logit(${name})`, formatNumber(logits[0])]];
  return [predicted, [values.length === 1 ? `p(${name})` : `max(p(${name}))`, Math.max(...values).toFixed(3)]];
}

class Explorer {
  constructor(root) {
    this.root = root;
    this.network = JSON.parse(this.find("script").textContent);
    this.savedValues = this.network.sliders.map(slider => slider.value);
    this.controls = this.network.sliders.map((slider, index) => this.addSlider(slider, index));
    this.find(".reset").onclick = () => this.showStep(null);
    if (this.network.steps.length) {
      this.find(".previous").onclick = () => this.showStep(Math.max(this.stepIndex - 1, 0));
      this.find(".next").onclick = () => this.showStep(Math.min(this.stepIndex + 1, this.network.steps.length - 1));
      this.find(".step-slider").oninput = event => this.showStep(event.target.valueAsNumber);
    }
    this.showStep(null);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  addSlider({ label, limit }, index) {
    const step = formatNumber(limit / SLIDER_STEP_COUNT);
    const slider = createElement("input", { type: "range", min: -limit, max: limit, step, ariaLabel: label });
    const field = createElement("input", { type: "number", step: "any", ariaLabel: `${label}, as a number` });
    for (const input of [slider, field]) {
      input.oninput = () => {
        if (!Number.isFinite(Math.fround(input.valueAsNumber))) return;
        this.setValues(this.values.with(index, input.valueAsNumber), "your weights", input);
      };
    }
    field.onblur = () => (field.value = formatNumber(this.values[index], 6));
    this.find(".sliders").append(createElement("div", {}, createElement("span", {}, label), slider, field));
    return { slider, field };
  }

  // Shows the weights after a step of training, or the saved weights if `index` is null.
  showStep(index) {
    const step = this.network.steps[index];
    this.stepIndex = index ?? 0;
    this.setValues(step?.values ?? this.savedValues, index ? `the weights after step ${index}` : "the initial weights");
    if (!this.network.steps.length) return;
    this.find(".step-slider").value = this.stepIndex;
    this.find(".step-title").textContent = step?.title ?? "Press Next to follow training from its first step.";
    this.find(".step-tables").replaceChildren(...(step?.tables ?? []).map(rows => createTable(rows, 1)));
  }

  // `editedInput` keeps its text, so that a number can be typed.
  setValues(values, description, editedInput) {
    this.values = values;
    this.controls.forEach(({ slider, field }, index) => {
      slider.value = values[index];
      if (field !== editedInput) field.value = formatNumber(values[index], 6);
    });
    const isStale = values.some((value, index) => value !== this.savedValues[index]);
    const section = this.root.closest("section, main");
    section.classList.toggle("stale", isStale);
    const staleNote = section.querySelector(".stale-mark") ? " The verdicts are stale." : "";
    this.find(".status").textContent = isStale ? `Showing ${description}.${staleNote}` : "Showing the model's weights.";
    const predict = createPredictor(this.network, values);
    if (this.network.plot) this.renderPlot(predict);
    if (this.network.truthTable) this.renderTruthTable(predict);
  }

  renderPlot(predict) {
    const { svg, legend } = drawPlot(this.network.plot, this.network.outputs[0], predict);
    const createEntry = ([background, opacity, label]) => {
      const swatch = createElement("i");
      Object.assign(swatch.style, { background, opacity });
      return createElement("span", {}, swatch, label);
    };
    this.find(".live-plot").replaceChildren(createElement("p", {}, ...legend.map(createEntry)), svg);
  }

  renderTruthTable(predict) {
    const { outputs, truthTable: { header, cells, inputs } } = this.network;
    const results = inputs.map(row => predict(row).flatMap((result, index) => listOutputCells(outputs[index], result)));
    const rows = results.map((columns, index) => [...cells[index], ...columns.map(([, cell]) => cell)]);
    const fullHeader = [...header, ...results[0].map(([name]) => name)];
    this.find(".live-table").replaceChildren(createTable([fullHeader, ...rows], header.length));
  }
}

for (const root of document.querySelectorAll(".explorer")) {
  root.hidden = false;
  if (root.open) new Explorer(root);
  else root.addEventListener("toggle", () => new Explorer(root), { once: true });
}
