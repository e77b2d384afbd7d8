"""The explorer in Chromium: its numbers against `predict`, and its controls by keyboard on a phone."""

import json

import numpy as np
import pytest

import nnspec
from nnspec.claims.core.domain import Domain
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.compiler.raw_units import RawUnits
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.model.provenance import compute_model_hash
from nnspec.report.page import build_sections, render_page
from nnspec.report.teaching.explorer import build_explorer
from nnspec.report.teaching.graph_json import OPERATOR_TYPES, SMOOTH_ACTIVATION_NAMES
from nnspec.report.teaching.sliders import WeightSliders
from tests.pipeline.test_tracing import OR_PERCEPTRON
from tests.report.chromium import PHONE_WIDTH, launch_browser

RNG = np.random.default_rng(0)
ROWS = {
    "x": RNG.uniform(1000, 1010, 30).round(2).tolist(),
    "gap": [None, *RNG.normal(size=29).tolist()],
    "color": [None, *RNG.choice(["red", "green"], 29).tolist()],
    "y": RNG.uniform(1, 500, 30).tolist(),
    "kind": RNG.choice(["a", "b", "c"], 30).tolist(),
}
NUMERIC = {"inputs": {"x": "number"}, "outputs": {"y": "number"}}
SPECS = {
    **{name: NUMERIC | {"hidden": [{"units": 3, "activation": name}]} for name in ACTIVATIONS},
    "encodings": {
        "inputs": {"color": "category", "x": {"type": "number", "bins": 3}, "gap": "number"},
        "hidden": [2, {"type": "dropout", "rate": 0.5}],
        "outputs": {"kind": "category", "y": "number"},
    },
    "residual": NUMERIC | {"hidden": [2, {"type": "residual", "layers": [2]}]},
    "log link": NUMERIC | {"outputs": {"y": {"type": "number", "loss": "poisson"}}},
    "constraints": NUMERIC | {"hidden": [3], "claims": {"c": {"always": "200 <= y <= 300", "enforce": True}}},
}
MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!--"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def write_page(spec, directory):
    (directory / "spec.json").write_text(json.dumps(spec))
    sections = list(build_sections([directory / "spec.json"], SearchConfig()))
    (directory / "page.html").write_text(render_page(sections, "page"), encoding="utf-8")
    return directory / "page.html"


@pytest.fixture(scope="module")
def or_page(tmp_path_factory):
    claims = {"computes OR": {"always": "y == (x1 or x2)"}, "no XOR": {"impossible": "y == (x1 != x2)"}}
    return write_page(OR_PERCEPTRON | {"claims": claims}, tmp_path_factory.mktemp("or"))


@pytest.fixture
def page(browser, or_page):
    browser.open_page(or_page)
    yield browser
    assert browser.errors == []


def read_texts(page, selector):
    elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
    is_visible = "element => element.checkVisibility({visibilityProperty: true})"
    return page.evaluate_script(f"{elements}.filter({is_visible}).map(element => element.textContent)")


def read_state(page):
    """Return the predicted column of the truth table, the boundary's path and the count of stale verdicts."""
    boundary = page.evaluate_script("document.querySelector('.boundary').getAttribute('d')")
    predictions = "".join(read_texts(page, ".live-table td.first-output"))
    return predictions, boundary, len(read_texts(page, ".claims .stale-mark"))


def tab_to_control(page, name):
    for _ in range(30):
        page.press_keys("Tab")
        if (
            page.evaluate_script("document.activeElement.ariaLabel ?? document.activeElement.textContent")
            == name
        ):
            return
    pytest.fail(f"the Tab key does not reach {name!r}")


def test_interpreter_matches_predict_before_and_after_the_sliders_move(page):
    operators = set()
    for name, spec in SPECS.items():
        network = nnspec.compile(spec, ROWS)
        models = [network.to_model(network.init_numpy_params(seed)) for seed in (0, 1)]
        models[1] = models[1].with_params({key: array * 2 + 0.3 for key, array in models[1].params.items()})
        data = build_explorer(models[0], None).data
        operators |= {node["op"] for node in data["nodes"]}
        domain = Domain.from_spec(network.spec, network.fitted)
        numbers, codes = domain.encode_arrays(domain.to_points(network.read_table(ROWS)))
        inputs = [
            {"numbers": [None if np.isnan(value) else value for value in row], "codes": row_codes}
            for row, row_codes in zip(numbers.tolist(), codes.tolist(), strict=True)
        ]
        moved_values = WeightSliders(models[0]).get_values(RawUnits(network).to_raw_params(models[1].params))
        saved_values = [slider["value"] for slider in data["sliders"]]
        for model, values in zip(models, (saved_values, moved_values), strict=True):
            script = f"{json.dumps(inputs)}.map(createPredictor({json.dumps(data)}, {values}))"
            rows, expected = page.evaluate_script(script), model.predict(ROWS)
            actual = [row[-1]["values"][0] for row in rows]
            np.testing.assert_allclose(actual, expected["y"], rtol=1e-5, atol=1e-3, err_msg=name)
            if "kind" in expected:
                classes = data["outputs"][0]["classes"]
                assert [classes[row[0]["classIndex"]] for row in rows] == expected["kind"].to_list()
                probabilities = [row[0]["values"][classes.index("a")] for row in rows]
                np.testing.assert_allclose(probabilities, expected["kind_probability_a"], atol=1e-5)
    assert operators == {op_type.__name__ for op_type in OPERATOR_TYPES} | {*SMOOTH_ACTIVATION_NAMES.values()}


def test_slider_moves_the_boundary_and_the_truth_table_and_marks_the_verdict_stale(page):
    saved_state = predictions, boundary, stale_count = read_state(page)
    assert (predictions, stale_count) == ("0111", 0)
    tab_to_control(page, "bias(y)")
    page.press_keys("ArrowLeft")
    assert read_state(page)[1] != boundary
    assert read_state(page)[::2] == ("0111", 1)  # The `impossible` claim is not about these weights.
    page.press_keys("Tab", "-", "3")
    assert read_state(page)[::2] == ("0001", 1)
    tab_to_control(page, "Reset")
    page.press_keys("Enter")
    assert read_state(page) == saved_state


def test_steps_show_the_trace_and_end_at_the_checked_weights(page):
    saved_state = read_state(page)
    tab_to_control(page, "Training step")
    page.press_keys("ArrowRight")
    assert read_state(page)[::2] == ("0000", 1)
    tab_to_control(page, "Next")
    page.press_keys("Enter")
    assert read_texts(page, ".step-title")[0].startswith("step 2 (epoch 1)")
    assert read_texts(page, ".step-tables > :last-child tr:last-child td") == [
        "bias(y)",
        "-1",
        "-1",
        "1",
        "0",
    ]
    assert page.evaluate_script("document.documentElement.scrollWidth") <= PHONE_WIDTH
    page.evaluate_script("document.querySelector('.step-slider').focus()")
    page.press_keys("End")
    assert read_state(page) == saved_state


def test_page_states_the_hash_and_has_a_figure_of_the_trace(page):
    (provenance,) = read_texts(page, ".provenance")
    assert provenance.endswith(compute_model_hash(nnspec.train(OR_PERCEPTRON)))
    assert "Trace of the weights" in read_texts(page, "figure strong")


def test_user_text_stays_text(page, tmp_path):
    spec = {
        "inputs": {"color": {"type": "category", "classes": [MARKUP, "b"]}, "x": "binary"},
        "outputs": {"y": {"type": "category", "classes": [MARKUP, "c"], "weights": [[1, 0, 0], [0, 1, 1]]}},
    }
    page.open_page(write_page(spec, tmp_path))
    assert MARKUP in read_texts(page, ".live-table td")
    assert f"weight(y[c], color = {MARKUP})" in read_texts(page, ".sliders span")
    assert page.evaluate_script("[document.title, document.images.length]") == ["Spec", 0]


def test_explorer_starts_when_opened_and_marks_only_its_own_section(page, html, tmp_path):
    (tmp_path / "page.html").write_text(html, encoding="utf-8")
    page.open_page(tmp_path / "page.html")
    page.evaluate_script("""Promise.all([...document.querySelectorAll('.explorer')].map(explorer =>
        new Promise(resolve => { explorer.addEventListener('toggle', resolve); explorer.open = true; })))""")
    page.evaluate_script("document.querySelector('[id=\"xnor.yaml\"] .sliders input').focus()")
    page.press_keys("Home")
    assert read_texts(page, ".stale h2") == ["Xnor"]
    assert page.evaluate_script("document.documentElement.scrollWidth") <= PHONE_WIDTH


@pytest.mark.parametrize("hidden", [[20], [2, "batch_norm"]], ids=["too large", "batch norm"])
def test_unsupported_network_has_no_explorer(hidden):
    network = nnspec.compile(NUMERIC | {"hidden": hidden}, ROWS)
    assert build_explorer(network.to_model(network.init_numpy_params(0)), None) is None
