"""The page in headless Chromium, at a phone's width."""

import json
import re
import subprocess
from html import unescape
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from tests.report.chromium import CHROMIUM, FLAGS, PHONE_WIDTH

# A window cannot be as narrow as a phone, but an iframe can. Its color scheme replaces the reader's.
HARNESS = """<!doctype html><meta charset="utf-8"><body><script>
const measurements = {};
for (const scheme of ["light", "dark"]) {
  const frame = document.createElement("iframe");
  frame.style = `width: WIDTHpx; height: 700px; border: 0; color-scheme: ${scheme}`;
  frame.srcdoc = PAGE;
  frame.onload = () => {
    const page = frame.contentDocument, view = frame.contentWindow;
    const selectAll = (selector, root = page) => [...root.querySelectorAll(selector)];
    const getBox = element => element.getBoundingClientRect();
    const isClipped = text => {
      const textBox = getBox(text), svgBox = getBox(text.closest("svg"));
      const overhang = Math.max(
        svgBox.left - textBox.left, textBox.right - svgBox.right, textBox.bottom - svgBox.bottom);
      return textBox.width && overhang > 1;
    };
    let saved;
    view.HTMLAnchorElement.prototype.click = function () { saved = [this.download, this.href]; };
    page.querySelector("[id='xnor.yaml'] .save:not([hidden])").click();
    measurements[scheme] = {
      title: page.title,
      width: page.documentElement.scrollWidth,
      backgrounds: selectAll("svg").map(svg => view.getComputedStyle(svg.querySelector("rect, path")).fill),
      textColors: selectAll("svg text").map(text => view.getComputedStyle(text).fill),
      clipped: selectAll("svg text").filter(isClipped).map(text => text.textContent),
      brokenLinks: selectAll("nav a")
        .filter(link => !page.getElementById(decodeURIComponent(link.hash.slice(1)))).length,
      fetched: view.performance.getEntriesByType("resource").length,
      saved,
    };
    document.title = JSON.stringify(measurements);
    frame.remove();
  };
  document.body.append(frame);
}
</script>"""


@pytest.fixture(scope="module")
def measurements(html, tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    directory = tmp_path_factory.mktemp("browser")
    harness = HARNESS.replace("WIDTH", str(PHONE_WIDTH)).replace(
        "PAGE", json.dumps(html).replace("<", "\\u003c")
    )
    (directory / "harness.html").write_text(harness, encoding="utf-8")
    command = [
        CHROMIUM,
        *FLAGS,
        f"--user-data-dir={directory}",
        "--dump-dom",
        (directory / "harness.html").as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    return json.loads(unescape(re.search("<title>(.*?)</title>", document)[1]))


def compute_contrast(first, second):
    """Return the WCAG contrast ratio of two `rgb(...)` colors."""

    def compute_luminance(color):
        channels = [int(channel) / 255 for channel in re.findall(r"\d+", color)]
        linear = [
            channel / 12.92 if channel <= 0.04045 else ((channel + 0.055) / 1.055) ** 2.4
            for channel in channels
        ]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(compute_luminance, (first, second)))
    return lighter / darker


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_figures_follow_the_color_scheme_with_sufficient_contrast(measurements, scheme):
    (background,) = set(measurements[scheme]["backgrounds"])
    assert (compute_contrast(background, "rgb(0, 0, 0)") < 2) == (scheme == "dark")
    assert (
        min(compute_contrast(text_color, background) for text_color in measurements[scheme]["textColors"])
        >= 4.5
    )


def test_page_fits_a_phone_and_no_label_is_clipped(measurements):
    assert measurements["light"]["width"] <= PHONE_WIDTH
    assert measurements["light"]["clipped"] == []


def test_page_fetches_nothing_runs_no_user_script_and_has_no_broken_link(measurements):
    assert (
        measurements["light"]["fetched"],
        measurements["light"]["title"],
        measurements["light"]["brokenLinks"],
    ) == (0, "Examples", 0)


def test_saved_svg_uses_the_light_theme_on_a_dark_page(measurements):
    name, url = measurements["dark"]["saved"]
    assert name == "Xnor - The counterexample.svg"
    background = ElementTree.fromstring(unquote(url.partition(",")[2])).find(".//{*}path")
    assert "#ffffff" in background.get("style")
