"""Check results as JUnit XML, which CI services display."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from nnspec.claims.core.results import Results
from nnspec.files import write_atomically

INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(results: Results, path: Path) -> None:
    root = Element("testsuites", name="nnspec")
    suites: dict[str, Element] = {}

    def add_test_case(spec: str, name: str, seconds: float = 0) -> Element:
        if spec not in suites:
            suites[spec] = SubElement(root, "testsuite", name=spec)
        return SubElement(suites[spec], "testcase", classname=spec, name=name, time=f"{seconds:.3f}")

    for result in results:
        test_case = add_test_case(result.spec, result.name, result.seconds)
        if result.passed:
            SubElement(test_case, "system-out").text = str(result)
        else:
            SubElement(test_case, "failure", message=f"{result.verdict}: {result.description}").text = str(
                result
            )
    for check_error in results.errors:
        test_case = add_test_case(check_error.spec, check_error.name or "the spec")
        SubElement(test_case, "error", message=check_error.error.problems[0].message).text = str(
            check_error.error
        )
    for element in (root, *suites.values()):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    text = INVALID_XML_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", tostring(root, "unicode"))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n', encoding="utf-8")
