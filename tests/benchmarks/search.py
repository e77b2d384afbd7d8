"""The falsifier's throughput against Hypothesis, its recall on known violations, and the textbook's check."""

import tempfile
import time

import jax
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nnspec
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig
from nnspec.claims.kinds.universal import build_property
from nnspec.pipeline.context import CheckContext
from tests.benchmarks.harness import NNSPEC, compile_bytecode, measure_min_seconds, print_table, run_process
from tests.claims.nets import make_violating_spec

HYPOTHESIS_EXAMPLE_COUNT = 2000
VIOLATING_SPEC_COUNT = 20


def make_random_spec():
    rng = np.random.default_rng(0)
    *hidden_weights, output_weights = (
        rng.normal(0, fan_in**-0.5, (fan_out, fan_in)) for fan_in, fan_out in ((8, 64), (64, 64), (64, 1))
    )
    return {
        "inputs": {"x": {"type": "vector", "size": 8, "range": [-1, 1]}},
        "hidden": [{"weights": weights} for weights in hidden_weights],
        "outputs": {"y": {"type": "number", "weights": output_weights}},
        "claims": {"bounded": {"always": "y < 100"}},
    }


def prepare_search(spec, seed=0):
    """Return a function that falsifies the spec's only claim at the default effort, without the verifier.

    That function returns the number of distinct cases, and the counterexample or None.
    """
    context = CheckContext(spec, SearchConfig(seed))
    (claim_name,) = context.spec.claims
    claim = context.parse_claim(claim_name, context.model)
    prop = build_property(context.model, context.build_domain(context.model, claim), claim)

    def run_search():
        falsifier = Falsifier(prop, context.config)
        falsifier.run_initial_search()
        falsifier.run_full_search()
        return falsifier.case_count, falsifier.counterexample

    return run_search


def measure_throughput():
    spec = make_random_spec()
    model = nnspec.train(spec)
    forward = jax.jit(lambda x: model.network.apply(model.params, {"x": x})["y"])

    @settings(
        max_examples=HYPOTHESIS_EXAMPLE_COUNT,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.floats(-1, 1, width=32), min_size=8, max_size=8))
    def run_hypothesis(x):
        assert float(forward(np.array(x, np.float32))) < 100

    batch = np.random.default_rng(0).uniform(-1, 1, (4096, 8)).astype(np.float32)
    run_search = prepare_search(spec)
    hypothesis_rate = HYPOTHESIS_EXAMPLE_COUNT / measure_min_seconds(run_hypothesis, 3)
    case_count, _ = run_search()
    search_rate = case_count / measure_min_seconds(run_search)
    forward_rate = len(batch) / measure_min_seconds(lambda: np.asarray(forward(batch)), 200)
    rates = {
        "Hypothesis `@given`, one row per call": hypothesis_rate,
        "nnspec's search, counting distinct cases": search_rate,
        "A jitted forward pass on a pregenerated batch": forward_rate,
    }
    rows = [[name, f"{rate:,.0f}", f"{rate / hypothesis_rate:,.0f}"] for name, rate in rates.items()]
    print_table(["8-64-64-1, warm", "Cases per second", "Times Hypothesis"], rows)


def measure_recall():
    rows = []
    for shape in ("cross", "cube"):
        start = time.perf_counter()
        results = [
            prepare_search(make_violating_spec(seed, shape), seed)() for seed in range(VIOLATING_SPEC_COUNT)
        ]
        mean_seconds = (time.perf_counter() - start) / VIOLATING_SPEC_COUNT
        case_counts, counterexamples = zip(*results, strict=True)
        refuted_count = sum(point is not None for point in counterexamples)
        rows.append(
            [
                shape,
                f"{refuted_count} of {VIOLATING_SPEC_COUNT}",
                f"{max(case_counts):,}",
                f"{mean_seconds:.2f}",
            ]
        )
    print_table(["A millionth of an 8-input box", "Refuted", "Maximum cases", "Mean seconds"], rows)


def measure_textbook_check():
    compile_bytecode()
    rows = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("cold", "warm"):
            result = run_process([*NNSPEC, "check", "specs/textbook"], NNSPEC_CACHE=cache_directory)
            summary = result.stdout.splitlines()[-1]
            rows.append([cache_state, f"{result.seconds:.1f}", f"{result.peak_megabytes:.0f}", summary])
    print_table(["`nnspec check specs/textbook`", "Seconds", "Peak MB", "Result"], rows)


def main():
    measure_throughput()
    measure_recall()
    measure_textbook_check()


if __name__ == "__main__":
    main()
