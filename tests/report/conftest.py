import pytest

from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.report.page import build_sections, render_page

# Together these produce every kind of chart. Explicit weights avoid compiling a training step.
SPECS = {
    "xnor": """
        # Two gates feed a third.
        description: OR over AND and NOR.
        inputs: {x1: binary, x2: binary}
        hidden: [{activation: sigmoid, weights: [[20, 20], [-20, -20]], bias: [-30, 10]}]
        outputs: {y: {type: binary, weights: [[20, 20]], bias: [-10]}}
        claims:
          computes XNOR: {always: y == (x1 == x2)}
          computes AND: {always: y == (x1 and x2)}
    """,
    "triangle": """
        inputs: {x: {type: number, range: [0, 4]}}
        hidden: [{weights: [[1], [1]], bias: [0, -2]}]
        outputs: {y: {type: number, weights: [[1, -2]]}}
        data: {train: {generate: function, function: 2 - abs(x - 2), rows: 20, noise: 0.1}}
        claims:
          rises: {increasing: {output: y, input: x}, expect: refuted}
          stays low: {always: y <= 1.5, expect: refuted}
    """,
    "perceptron": """
        inputs: {x: {type: vector, size: 2}}
        outputs: {y: {type: binary, classes: [-1, 1], activation: sign}}
        data: {train: {generate: separable, rows: 40, margin: 0.1}}
        training: {rule: perceptron}
        claims:
          always positive: {always: y == 1, expect: refuted}
          steady: {robust: {output: y, radius: 0.3}, split: train, expect: refuted}
    """,
    "untrained": """
        inputs: {x1: binary, x2: binary}
        outputs: {y: {type: binary, activation: step}}
        claims:
          no OR: {impossible: y == (x1 or x2), expect: refuted}
    """,
    "markup": r"""
        name: <b>수박</b> & $x^2$
        description: </p><img src=x onerror="document.title='run'">
        inputs:
          당도: {type: number, range: [0, 1]}
          색: {type: category, classes: [<i>초록</i>, '$a_b$', "bell\a"]}
        outputs:
          익음:
            {type: category, classes: [</svg><script>, '_$\frac$'], weights: [[3, 1, 0, 0], [-3, 0, 1, 0]]}
        claims:
          <u>ignores</u> the colour: {ignores: {output: p(익음), input: 색}, expect: refuted}
    """,
}


@pytest.fixture(scope="session")
def spec_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("specs")
    for name, text in SPECS.items():
        (directory / f"{name}.yaml").write_text(text, encoding="utf-8")
    return directory


@pytest.fixture(scope="session")
def sections(spec_directory):
    """Each spec's section, by its file's stem."""
    return {
        section.file.removesuffix(".yaml"): section
        for section in build_sections([spec_directory], SearchConfig(0, 1))
    }


@pytest.fixture(scope="session")
def html(sections):
    return render_page(list(sections.values()), "examples")
