"""The contents of a report page, and the command that writes it."""

import re
from html import unescape
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import nnspec
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.report.claim_view import build_claim_view
from nnspec.report.core.figure import Figure, format_number, truncate_label
from nnspec.report.model_view import build_model_view
from nnspec.report.page import build_sections


def get_svg_texts(figure):
    return [text.text for text in ElementTree.fromstring(figure.svg).iterfind(".//{*}text")]


def get_panel_titles(view):
    return [panel.title for panel in view.panels]


def get_claim_view(section, name):
    return next(view for view in section.claims if view.result.name == name)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("xnor", ["The network", "Truth table", "Decision boundary of y"]),
        ("triangle", ["The network", "y against x", "Residuals of y"]),
        (
            "perceptron",
            [
                "The network",
                "Decision boundary of y",
                "Learning curve",
                "Trace of the weights",
                "Confusion matrix of y",
            ],
        ),
        ("untrained", ["The network"]),
    ],
)
def test_panels_are_selected_by_model_type(sections, spec, expected):
    assert get_panel_titles(sections[spec].model) == expected


def test_diagram_labels_all_weights_unless_untrained(sections):
    def get_diagram_numbers(spec):
        texts = (
            text.replace("\N{MINUS SIGN}", "-")
            for text in get_svg_texts(sections[spec].model.panels[0])
            if text
        )
        return sorted(int(text) for text in texts if re.fullmatch(r"-?\d+", text))

    assert get_diagram_numbers("xnor") == [-30, -20, -20, -10, 10, 20, 20, 20, 20]
    assert get_diagram_numbers("untrained") == []


def test_truth_table_shows_hidden_units_and_highlights_violations(sections):
    table, _ = get_claim_view(sections["xnor"], "computes AND").panels
    assert table.header == ["x1", "x2", "h0", "h1", "y", "p(y)"]
    assert ["".join(row[:5]) for row in table.rows] == ["00011", "01000", "10000", "11101"]
    assert table.highlighted_rows == [0]


@pytest.mark.parametrize(
    ("spec", "name", "expected"),
    [
        ("xnor", "computes AND", {"counterexample", "y = 0", "y = 1"}),
        ("triangle", "rises", {"counterexample", "decreasing"}),
        ("triangle", "stays low", {"counterexample", "the claim is false", "1.5"}),
        ("perceptron", "always positive", {"counterexample", "the claim is false", "x[0]", "x[1]"}),
        ("perceptron", "steady", {"counterexample", "x[0]", "x[1]"}),
        ("untrained", "no OR", {"y = 0", "y = 1"}),
        ("markup", "<u>ignores</u> the colour", {"counterexample", "<i>초록</i>", "$a_b$"}),
    ],
)
def test_counterexample_plot_has_expected_labels(sections, spec, name, expected):
    assert expected <= set(get_svg_texts(get_claim_view(sections[spec], name).panels[-1]))


def test_counterexample_marker_has_the_counterexample_coordinate(sections):
    view = get_claim_view(sections["triangle"], "stays low")
    svg = ElementTree.fromstring(view.panels[0].svg)
    ticks = [text for text in svg.iterfind(".//{*}text") if text.text in ("0", "4")]
    left, right = (float(tick.get("x")) for tick in ticks if "middle" in tick.get("style"))
    marker = next(use for use in svg.iterfind(".//{*}use") if "#ee3b4b; stroke-width: 2" in use.get("style"))
    plotted_x = 4 * (float(marker.get("x")) - left) / (right - left)
    assert plotted_x == pytest.approx(view.result.counterexample[0]["x"], abs=0.01)


def test_image_input_gives_counterexample_and_example_tiles():
    pixels = np.random.default_rng(0).integers(0, 17, (12, 49))
    rows = [{"pixels": row, "bright": int(sum(row) > 400)} for row in pixels.tolist()]
    spec = {
        "inputs": {"pixels": {"type": "vector", "size": 49, "range": [0, 16]}},
        "outputs": {"bright": {"type": "binary", "weights": [[1] * 49], "bias": [-400]}},
        "data": {"train": {"rows": rows}},
        "claims": {"steady": {"robust": {"output": "bright", "radius": 2}, "split": "train"}},
    }
    (result,) = nnspec.check(spec)
    (figure,) = build_claim_view(result).panels
    assert figure.svg.count("<image") == 3
    assert {"pred. 0", "pred. 1", "difference"} <= set(get_svg_texts(figure))
    assert build_model_view(result.model).panels[-1].svg.count("<image") == 8


def test_text_examples_list_misclassified_rows_first():
    rows = [{"review": "good film", "liked": 1}, {"review": "bad film", "liked": 0}] * 10
    data = {"train": {"rows": rows}, "test": {"rows": [*rows, {"review": "good film", "liked": 0}]}}
    model = nnspec.train({"inputs": {"review": "text"}, "outputs": {"liked": "binary"}, "data": data})
    table = build_model_view(model).panels[-1]
    assert (table.rows[0], table.highlighted_rows, len(table.rows)) == (["good film", "1", "0"], [0], 8)


def test_every_figure_is_a_self_contained_svg(sections):
    views = [view for section in sections.values() for view in (section.model, *section.claims)]
    for figure in (panel for view in views for panel in view.panels if isinstance(panel, Figure)):
        ids = {element.get("id") for element in ElementTree.fromstring(figure.svg).iter()}
        assert set(re.findall(r'(?:href="|url\()#(\w+)', figure.svg)) <= ids


def test_page_is_self_contained_and_starts_with_verdicts(html):
    assert not re.findall(r'<[^<>]*\b(?:src|href)="(?!#|data:)|url\((?!#)|@import', html)
    xnor = html[html.index('<section id="xnor.yaml">') :]
    offsets = [
        xnor.index(text) for text in ("computes XNOR", "The counterexample", "The network", "The spec")
    ]
    assert offsets == sorted(offsets)
    assert "# Two gates feed a third." in xnor


def test_user_text_is_escaped(html, sections):
    assert not re.findall(r"<(?:b|i|u|img)[ >]", html)
    assert html.count("<script>") == 1
    assert "<b>수박</b> & $x^2$" in unescape(html)
    assert {"</svg><script>", r"_$\frac$", "당도"} <= set(get_svg_texts(sections["markup"].model.panels[1]))


def test_host_matplotlib_settings_neither_apply_nor_change(sections):
    model = get_claim_view(sections["triangle"], "rises").result.model
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert build_model_view(model).panels == sections["triangle"].model.panels
        assert matplotlib.rcParams["text.usetex"]


def test_numbers_are_rounded_and_labels_truncated():
    assert [format_number(value) for value in (0.5, -0.0, 12345.6, 2.4649, 1e9)] == [
        "0.5",
        "0",
        "12,346",
        "2.46",
        "1e+09",
    ]
    assert truncate_label("수박\n수박수박", 8) == "수박 수\N{HORIZONTAL ELLIPSIS}"


def test_failed_claim_exits_with_1_and_writes_the_page(cli, spec_directory, tmp_path):
    result = cli(
        "report", spec_directory / "xnor.yaml", "-o", tmp_path / "x.html", "--set", "description=Changed"
    )
    assert result.status == 1
    assert "1 failed" in result.out
    text = (tmp_path / "x.html").read_text(encoding="utf-8")
    assert "Changed" in text
    assert "OR over AND and NOR" not in text


def test_saved_model_is_reported_without_its_spec_file(cli, sections, tmp_path):
    get_claim_view(sections["triangle"], "rises").result.model.save(tmp_path / "triangle.safetensors")
    assert cli("report", tmp_path / "triangle.safetensors", "-o", tmp_path / "x.html").status == 0
    assert "y against x" in (tmp_path / "x.html").read_text(encoding="utf-8")


def test_invalid_spec_hides_no_section_and_alone_writes_no_page(cli, spec_directory, tmp_path):
    (tmp_path / "bad.yaml").write_text("inputs: {x: nmber}\noutputs: {y: number}")
    page = tmp_path / "x.html"
    assert cli("report", tmp_path / "bad.yaml", spec_directory / "xnor.yaml", "-o", page).status == 2
    text = page.read_text(encoding="utf-8")
    assert "bad.yaml:1:" in text
    assert "computes XNOR" in text
    assert cli("report", tmp_path / "bad.yaml", "-o", page).status == 2
    assert page.read_text(encoding="utf-8") == text


def test_spec_without_claims_does_not_receive_the_next_files_results(spec_directory, tmp_path, caplog):
    (tmp_path / "plain.yaml").write_text("inputs: {x: number}\noutputs: {y: {type: number, weights: [2]}}")
    (tmp_path / "empty").mkdir()
    sections = list(
        build_sections(
            [tmp_path / "plain.yaml", tmp_path / "empty", spec_directory / "xnor.yaml"], SearchConfig(0, 1)
        )
    )
    assert [(len(section.claims), len(section.results.errors)) for section in sections] == [
        (0, 0),
        (0, 1),
        (2, 0),
    ]
    assert get_panel_titles(sections[0].model) == ["The network", "y against x"]
    assert "skipped" not in caplog.text


def test_summary_svg_contains_the_diagram_and_the_first_chart(cli, spec_directory, tmp_path):
    cli("report", spec_directory / "xnor.yaml", "-o", tmp_path / "x.svg")
    figures = ElementTree.parse(tmp_path / "x.svg").iterfind(".//{*}svg")
    assert [figure.get("aria-label") for figure in figures] == ["The network", "Decision boundary of y"]


def test_output_with_an_unsupported_suffix_is_rejected(cli, spec_directory):
    result = cli("report", spec_directory / "xnor.yaml", "-o", spec_directory / "triangle.yaml")
    assert result.status == 2
    assert ".html" in result.err


def test_notebook_html_contains_the_report_figures(sections):
    results = sections["xnor"].results
    assert sections["xnor"].model.panels[2].svg in results[0].model._repr_html_()
    assert get_claim_view(sections["xnor"], "computes AND").panels[1].svg in results._repr_html_()
    assert "computes AND" not in results["computes XNOR"]._repr_html_()


def test_notebook_html_disables_mathjax(sections):
    classes = re.match(r'\s*<div class="(.*?)"', sections["markup"].results._repr_html_())[1]
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(classes.split())


def test_missing_extra_gives_plain_text_and_an_install_hint(cli, sections, monkeypatch):
    monkeypatch.setattr("nnspec.errors.find_spec", lambda module: None)
    assert sections["xnor"].results._repr_html_() is None
    assert "pip install" in cli("report", "any.yaml", "-o", "any.html").err
