"""The check at load finds each kind of fault, planted in the real kernels or in what launches them."""

import re
from dataclasses import replace

import pytest

from halfbyte.kernels import self_check
from halfbyte.kernels.cuda import CudaBackend
from tests.kernels.cuda.emulator import H100, TURING, EmulatedGpu

pytestmark = pytest.mark.slow


@pytest.fixture
def finding(monkeypatch):
    """What one case of the self-check says when it fails. It must compute a wrong result, and not crash."""
    compare = self_check._compare

    def of(gpu, name):
        monkeypatch.setattr(
            self_check, "_compare", lambda case, *rest: case.name == name and compare(case, *rest)
        )
        [result] = filter(None, CudaBackend(gpu).check())
        assert not result.passed
        assert result.detail.startswith("relative error"), result.detail
        return result.detail

    return of


def parameters_of(launch):
    """The names of a kernel's parameters, with their macros expanded."""
    source = launch.variant.source().replace("\\\n", "")
    macros = dict(re.findall(r"#define (\w+_PARAMETERS) (.*)", source))
    text = re.search(rf"__global__[^{{;]*\s{launch.kernel}\((.*?)\) {{", source, re.DOTALL)[1]
    while found := re.search(r"\b\w+_PARAMETERS\b(?!\()", text):
        text = text.replace(found[0], macros[found[0]])
    text = re.sub(r"NORM_PARAMETERS\((\w+)\)", r"\1_weight, \1_bias, \1_centered, \1_eps", text)
    return [re.search(r"\w+$", parameter.strip())[0] for parameter in text.split(",")]


@pytest.mark.parametrize(
    ("case", "card", "old", "new", "where"),
    [
        pytest.param(
            "grouped attention",
            H100,
            "queries + place_of(min(first_query + row, last_query)) * width;",
            "queries + (place_of(min(first_query + row, last_query)) - (prompt.w % 32 == 1 &&"
            " (first_query + row) / group == prompt.w - 1 ? (first_query + row) % group : 0)) * width;",
            r"step [12],",
            id="a stride of 0 over a group, for the token past a multiple of 32",
        ),
        pytest.param(
            "attention",
            H100,
            "max(0, earliest + 1 - window)",
            "max(prompt.y, earliest + 1 - window)",
            r"step [23],",
            id="a cached prefix is ignored",
        ),
        pytest.param(
            "attention",
            H100,
            "max(begin, job.w)",
            "max(begin, job.y)",
            r"step 3, of 17 \+ 1 \+ 3 rows",
            id="a short span does not append its earlier tokens",
        ),
        pytest.param(
            "attention",
            TURING,
            "c, a[2], a[3], b1",
            "c, a[3], a[2], b1",
            "",
            id="fragments are swapped on sm_75",
        ),
        pytest.param(
            "5-bit table linear",
            TURING,
            "word << (4 - shift)",
            "word << 4",
            "",
            id="the fifth bit is another output's",
        ),
        pytest.param(
            "experts",
            H100,
            "orders + member * places + place",
            "orders + place",
            "",
            id="every expert takes the first one's act-order",
        ),
        pytest.param(
            "experts",
            H100,
            "place % block_rows == 0",
            "place == 0",
            r"step [14],",
            id="an expert's second block of rows is left out",
        ),
        pytest.param(
            "delta rule",
            H100,
            "if (slot >= 0 && holds(c))",
            "if (slot >= 0 && holds(c) && first + i == span.y - 1)",
            r"step [23],",
            id="a state is saved only after a span's last row",
        ),
    ],
)
def test_a_fault_in_a_kernel(compiler, finding, case, card, old, new, where):
    gpu = EmulatedGpu(compiler, card, reverse=True, edit_source=lambda source: source.replace(old, new))
    assert re.search(where, finding(gpu, case))


@pytest.mark.parametrize(
    ("case", "kernel", "parameter", "value"),
    [
        ("windowed attention", "attend_prompts", "window", 41),
        ("windowed attention", "attend", "window", 41),
        ("capped attention", "attend_prompts", "softcap", 0.0),
        ("capped attention", "attend", "softcap", 0.0),
        ("attention with sinks", "attend_prompts", "sinks", None),
        ("attention with sinks", "attend", "sinks", None),
        ("grouped attention", "append", "key_weight", None),
        ("8-bit grouped attention", "append", "key_weight", None),
        ("8-bit windowed attention", "attend", "window", 21),
        ("4-bit linear", "finish", "bias", None),
        ("8-bit linear", "dequantize", "spans", 0),
        ("wide linear", "product", "tiles", 12),
        ("LLaMA layer", "attend", "next_places", None),
        ("LLaMA layer", "product", "next_weights", None),
        ("OPT layer", "product", "mean_weights", None),
        ("4-bit table linear", "table_product", "center", 0.0),
        ("5-bit table linear", "table_product", "levels", 1),
        ("6-bit table linear", "table_dequantize", "stage_groups", 4),
        ("8-bit table linear", "table_product", "zero", 127.0),
        ("uneven table linear", "table_product", "table3", 0),
        ("6-bit table lookup", "table_look_up", "bits", 5),
        ("tied floats", "look_up", "stride", 99),
        ("layer of mixed tables", "table_product", "next_weights", None),
        ("scales, gates and norms by runs", "normalize", "adds", 0),
        ("scales, gates and norms by runs", "multiply_rows", "first_column", 0),
        ("scales, gates and norms by runs", "scale_rows", "cap", 0.0),
        ("shared attention", "append", "value_weight", None),
        ("shared attention", "attend", "growth_rate", 0.0),
        ("convolution", "convolve", "bias", None),
        ("delta rule", "delta_rule", "cycled", 0),
        ("delta rule", "gate_heads", "head_weight", None),
        ("experts", "route", "bias", None),
        ("experts", "route", "expert_scales", None),
        ("experts", "expert_product", "biases", None),
        ("experts", "combine", "adds", 0),
        ("mixed experts", "route", "chosen_groups", 3),
        ("mixed experts", "expand", "limit", 9.0),
        ("mixed experts", "expert_table_product", "table3", 0),
        ("wide experts", "expand", "splits", 1),
    ],
)
def test_a_setting_that_a_kernel_does_not_get(compiler, finding, case, kernel, parameter, value):
    def edit(launch):
        if launch.kernel != kernel:
            return launch
        arguments = dict(zip(parameters_of(launch), launch.arguments, strict=True))
        assert parameter in arguments
        return replace(launch, arguments=tuple((arguments | {parameter: value}).values()))

    # The fused path is the same on both cards, and sm_75's takes fewer rows to check.
    assert finding(
        EmulatedGpu(compiler, TURING if "layer" in case or "table" in case else H100, edit_launch=edit), case
    )


def test_a_second_block_of_rows_that_is_left_out(compiler, finding):
    def edit(launch):
        return replace(launch, grid=(1, launch.grid[1])) if launch.kernel == "product" else launch

    assert "of 65 rows" in finding(EmulatedGpu(compiler, edit_launch=edit), "4-bit linear")


def test_cublas_losing_its_last_row(compiler, finding):
    class Faulty(EmulatedGpu):
        def multiply(self, x, weights, out):
            super().multiply(x[:-1], weights, out[:-1])

    assert "of 66 rows" in finding(Faulty(compiler), "4-bit linear")


def test_a_graph_that_differs_from_its_launches_by_less_than_rounding(compiler, finding):
    def edit(launch):
        if gpu._graph is None or launch.kernel != "attend":
            return launch
        arguments, scale = list(launch.arguments), parameters_of(launch).index("scale")
        arguments[scale] *= 1.0001
        return replace(launch, arguments=arguments)

    gpu = EmulatedGpu(compiler, edit_launch=edit)
    assert re.match(r"relative error \S+e-0[4-7] in step [456],", finding(gpu, "replayed graph"))


def test_a_graph_that_misses_a_launch(compiler, finding):
    class Faulty(EmulatedGpu):
        def _run(self, launch, *rest):
            if not (self.replaying and launch.kernel == "look_up"):
                super()._run(launch, *rest)

        def record(self, work):
            def replay():
                self.replaying = True
                graph()
                self.replaying = False

            graph = super().record(work)
            return replay

        replaying = False

    assert re.search("step [456],", finding(Faulty(compiler), "replayed graph"))
