"""The benchmark's arithmetic, alternation and reporting, with a simulated card in place of a GPU."""

import dataclasses
import itertools
import json
import weakref
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from bench import attention, gemm, report, results, startup
from bench.__main__ import main
from bench.attention import Attention
from bench.case import measure, worst_row_error
from bench.gemm import Gemm
from bench.suites import SUITES, Suite
from bench.timing import Clock, Contender, Timing, compare, input_set_count, running_orders


class FakeCard(Clock):
    """Runs calls asynchronously, as a GPU does: wall time passes only when someone waits."""

    def __init__(self, gap=0.0):
        self.gap = gap  # Between kernels: in wall time, but not in busy time.
        self.wall = self.queued = self.busy = 0.0
        self.calls = []
        self.turns = []

    def now(self):
        return self.wall

    def sleep(self, seconds):
        self.wall += seconds

    def kernel_seconds(self, work):
        before = self.busy
        work()
        return self.busy - before

    def contender(self, name, seconds, input_sets=((0,),)):
        def call(*inputs):
            duration = seconds() if callable(seconds) else seconds
            self.queued += duration + self.gap
            self.busy += duration
            self.calls.append(inputs)

        def wait(_):
            self.wall, self.queued = self.wall + self.queued, 0.0
            self.turns.append(name)

        return Contender(call, input_sets, wait)

    def compare(self, seconds, input_sets=((0,),), **settings):
        contenders = {name: self.contender(name, each, input_sets) for name, each in seconds.items()}
        return compare(contenders, clock=self, **settings)


def test_busy_time_counts_kernels_and_sustained_time_counts_the_gaps_too():
    timings = FakeCard(gap=10e-6).compare({"fast": 200e-6, "slow": 5e-3}, sustained=True)
    assert timings == {
        "fast": Timing(pytest.approx(200e-6), pytest.approx(210e-6)),
        "slow": Timing(pytest.approx(5e-3), pytest.approx(5.01e-3)),
    }


@pytest.mark.parametrize(("fastest", "sustained"), [(20e-6, True), (200e-6, False)], ids=["short", "not asked"])
def test_sustained_time_is_taken_for_all_contenders_or_none(fastest, sustained):
    timings = FakeCard().compare({"a": fastest, "b": 1e-3}, sustained=sustained)
    assert [timing.sustained for timing in timings.values()] == [None, None]


def test_contenders_take_turns_in_a_rotating_order():
    card = FakeCard()
    card.compare(dict.fromkeys("abc", 1e-3), sustained=True, busy_rounds=3, sustained_rounds=3)
    first_calls = sizing = warm_up = "abc"
    rounds = "abc" + "bca" + "cab"
    assert "".join(card.turns) == first_calls + sizing + rounds + warm_up + rounds


def test_each_of_forty_contenders_runs_both_early_and_late():
    names = [f"tile {index}" for index in range(40)]
    orders = list(running_orders(names, 6))
    assert all(sorted(order) == sorted(names) for order in orders)
    for name in names:
        places = [order.index(name) for order in orders]
        assert min(places) < 10
        assert max(places) >= 30


def test_a_slow_first_call_and_one_disturbed_round_leave_no_trace():
    durations = itertools.chain([2.0, 1e-3, 1e-3, 50e-3], itertools.repeat(1e-3))
    timings = FakeCard().compare({"a": lambda: next(durations)}, sustained=False)
    assert timings["a"].busy == pytest.approx(1e-3)


def test_shared_inputs_come_round_only_after_all_the_others():
    card = FakeCard()
    card.compare({"a": 1e-3, "b": 2e-3}, input_sets=[(index,) for index in range(5)], sustained=True)
    assert card.calls == [(index % 5,) for index in range(len(card.calls))]


@pytest.mark.parametrize("megabytes", [1, 4, 49, 500])
def test_rotated_inputs_outgrow_the_l2(megabytes):
    assert (input_set_count(megabytes << 20) - 1) * megabytes > 60


def test_a_sustained_comparison_takes_the_time_it_is_given():
    card = FakeCard()
    card.compare({"a": 200e-6, "b": 3e-3}, sustained=True, sustained_rounds=3, round_seconds=0.5, warm_up_seconds=2)
    assert 5 < card.wall < 5.5


def test_results_do_not_pile_up():
    class Result:
        pass

    card, alive, most_alive = FakeCard(), weakref.WeakSet(), 0
    plain = card.contender("a", 1e-3)

    def call(*inputs):
        nonlocal most_alive
        plain.call(*inputs)
        alive.add(result := Result())
        most_alive = max(most_alive, len(alive))
        return result

    compare({"a": Contender(call, plain.input_sets, plain.wait)}, sustained=True, clock=card)
    assert most_alive <= 2


SMALL_GEMMS = [
    Gemm(70, 40, 65, "NN", epilogue="bias + gelu"),
    Gemm(70, 40, 65, "NT", epilogue="bias + residual", dtype="float16"),
    Gemm(70, 40, 65, "TN", batch=3),
    Gemm(70, 40, 65, "TT"),
]
SMALL_ATTENTION = [Attention(3, 70, 4, 2, 32, causal=True, padded=True), Attention(2, 70, 2, 2, 64)]


def name_of(shape):
    return shape.name


class SteadyClock(Clock):
    """Runs the real calls and says that each burst took 100 us, which is too short to sustain."""

    def sleep(self, seconds):
        pass

    def kernel_seconds(self, work):
        work()
        return 100e-6


@pytest.fixture
def measure_without_cupti(monkeypatch):
    monkeypatch.setattr("bench.timing.ROTATED_BYTES", 100_000)
    return lambda *cases: list(measure(cases, SteadyClock()))


def with_contenders(shape, **contenders):
    return dataclasses.replace(shape.case(), jax_contenders=contenders, torch_contenders={})


@pytest.mark.parametrize("shape", SMALL_GEMMS, ids=name_of)
@pytest.mark.parametrize("peer", ["XLA", "cuBLAS"])
def test_gemm_peers_compute_what_jaxkern_does(shape, peer, measure_without_cupti, monkeypatch):
    real_gemm = jaxkern.gemm
    monkeypatch.setattr(jaxkern, "gemm", lambda *args, **named: real_gemm(*args, **named | {"implementation": "xla"}))
    case = shape.case()
    if peer == "XLA":
        case = dataclasses.replace(case, torch_contenders={})
    elif pytest.importorskip("torch").cuda.is_available() != (jax.default_backend() == "gpu"):
        pytest.skip("PyTorch and JAX have no device in common")
    (row,) = measure_without_cupti(case)
    assert "failure" not in row
    assert 0 < row["errors"][peer] < 0.02
    assert next(iter(row["busy_us"])) == "jaxkern"


@pytest.mark.parametrize("shape", SMALL_ATTENTION, ids=name_of)
def test_the_attention_reference_agrees_with_jax_nn(shape, measure_without_cupti):
    case = with_contenders(shape, peer=lambda *inputs: shape.attend(jax.nn.dot_product_attention, "xla", *inputs))
    (row,) = measure_without_cupti(case)
    assert "failure" not in row


def test_a_wrong_or_broken_contender_fails_its_own_case_only(measure_without_cupti):
    shape = SMALL_GEMMS[1]
    no_bias, last_element, nan, broken, right = measure_without_cupti(
        with_contenders(shape, peer=shape.xla, wrong=lambda a, b, bias, residual: shape.xla(a, b, None, residual)),
        with_contenders(shape, wrong=lambda *inputs: shape.xla(*inputs).at[-1, -1].add(1)),
        with_contenders(shape, wrong=lambda *inputs: shape.xla(*inputs).at[0, 0].set(jnp.nan)),
        with_contenders(shape, wrong=lambda *_: 1 / 0),
        with_contenders(shape, right=shape.xla),
    )
    for row in (no_bias, last_element, nan):
        assert "'wrong'" in row["failure"]
        assert "'peer'" not in row["failure"]
    assert broken["failure"].startswith("ZeroDivisionError")
    assert list(right["busy_us"]) == ["right"]


def test_large_rows_do_not_hide_an_error_in_a_small_one():
    assert worst_row_error([[100, 100], [0.5, 0.4]], [[100, 100], [0.5, 0.3]]) == pytest.approx(0.2)


def test_operations_are_counted_for_live_tokens_and_halved_when_causal():
    assert Gemm(3, 5, 7, "NN", batch=2).case().flops == 2 * 2 * 3 * 5 * 7
    assert Attention(2, 10, 4, 1, 32, causal=True).case().flops == 4 * 2 * 4 * 10 * 10 * 32 / 2
    padded = Attention(5, 10, 4, 1, 32, padded=True)
    lengths = np.asarray(padded.make_inputs(jax.random.key(0))[3])
    assert padded.case().flops == 4 * 4 * 32 * (lengths**2).sum() < 4 * 4 * 32 * 5 * 10**2


@pytest.mark.parametrize("shape", [*gemm.DENSE, *gemm.MODELS, *attention.FORWARD, *attention.MODELS], ids=name_of)
def test_every_benchmark_has_a_cuda_kernel(shape):
    case = shape.case()
    inputs = jax.eval_shape(case.make_inputs, jax.random.key(0))
    (call,) = jaxkern.explain(case.jax_contenders["jaxkern"], *inputs, target="h100").calls
    assert call.implementation == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [Gemm(2048, 2048, 2048, "NT"), Attention(4, 1024, 8, 8, 128, causal=True, padded=True)], ids=name_of
)
def test_cupti_sees_every_contender(shape):
    pytest.importorskip("torch")
    (row,) = measure([shape.case()])
    assert "failure" not in row
    for microseconds in row["busy_us"].values():
        assert 1e12 < row["flops"] / (microseconds * 1e-6) < 1e15  # A Hopper's peak is just under 1e15 a second.


@pytest.mark.slow
def test_startup_finds_each_distinct_kernel_compiled_once():
    figures = {row["name"]: row["value"] for row in startup.rows()}
    assert figures["A 32-layer model: kernel launches"] >= 5 * 32
    assert 2 <= figures["A 32-layer model: compilations"] == figures["A 32-layer model: distinct kernels"] <= 5
    for operation in ("GEMM", "attention"):
        compiling = f"Compiling one {operation} kernel"
        assert figures[f"{compiling}, from the disk cache"] < figures[f"{compiling}, cold"] / 5


def run_of(*rows):
    return {"card": "A card", "date": "2000-01-02", "versions": {"jax": "1.2"}, "rows": list(rows)}


MADE_UP_RUN = run_of(
    {"name": "wins", "flops": 1e9, "busy_us": {"on": 10, "off": 80, "other": 90}, "sustained_us": {}},
    {
        "name": "loses",
        "flops": 1e9,
        "busy_us": {"on": 200, "off": 300, "other": 100},
        "sustained_us": {"on": 250, "off": 200, "other": 400},
    },
    {"name": "breaks", "failure": "ValueError: no\nand more"},
)


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(
        "Above\n<!-- begin summary -->\n<!-- end summary -->\n<!-- begin rule -->\nstale\n<!-- end rule -->\nBelow\n"
    )
    return path


def test_the_report_rates_the_first_contender_against_the_best_of_the_rest(page):
    report.write(page, {"rule": MADE_UP_RUN})
    lines = page.read_text().splitlines()
    assert "| `rule` | busy | 2, and 1 failed | **2.000** | 0.500 | loses |" in lines
    assert "| `rule` | sustained | 1, and 1 failed | **0.800** | 0.800 | loses |" in lines
    assert "| wins | 10.0 | 80.0 | 90.0 | 100 | 8.000 |" in lines
    assert "| loses | 200.0 / 250.0 | 300.0 / 200.0 | 100.0 / 400.0 | 5 / 4 | 0.500 / 0.800 |" in lines
    assert "**Failed:** breaks: `ValueError: no`" in lines
    assert "A card, 2000-01-02; jax 1.2." in lines
    assert (lines[0], lines[-1]) == ("Above", "Below")
    assert "stale" not in lines


def test_bars_of_the_chart_are_as_long_as_the_logarithms_of_the_ratios(page):
    report.write(page, {"rule": MADE_UP_RUN})
    boxes = ElementTree.parse(page.parent / "charts" / "rule.svg").iterfind("{*}rect[@height='11.0']")
    eightfold, half, _ = ({key: float(box.get(key)) for key in ("x", "width")} for box in boxes)
    assert eightfold["width"] == pytest.approx(3 * half["width"], abs=0.2)
    assert half["x"] + half["width"] == pytest.approx(eightfold["x"], abs=0.2)


def test_results_with_no_place_in_the_page_are_refused(page):
    with pytest.raises(ValueError, match="lines for homeless"):
        report.render(page, {"homeless": MADE_UP_RUN})


def test_the_page_has_a_place_for_every_suite():
    text = report.render(report.PAGE, {suite: run_of({"name": suite, "value": 7, "unit": "s"}) for suite in SUITES})
    assert all(f"| {suite} | 7 s |" in text[report.PAGE] for suite in SUITES)


def test_the_page_and_its_charts_hold_the_recorded_results_and_no_others():
    for path, text in report.render(report.PAGE, results.load(results.DEFAULT_PATH)).items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m bench report`"


def test_a_run_replaces_its_own_suite_and_is_saved_case_by_case(tmp_path, monkeypatch, capsys):
    def interrupted():
        yield MADE_UP_RUN["rows"][0]
        raise KeyboardInterrupt

    path = tmp_path / "results.json"
    path.write_text(json.dumps({"kept": MADE_UP_RUN, "rule": MADE_UP_RUN}))
    monkeypatch.setitem(SUITES, "rule", Suite("a rule", interrupted, needs_gpu=False))
    with pytest.raises(KeyboardInterrupt):
        main(["rule", "--out", str(path)])
    saved = results.load(path)
    assert saved["kept"] == MADE_UP_RUN
    assert saved["rule"]["rows"] == MADE_UP_RUN["rows"][:1]
    assert saved["rule"]["versions"]["jax"] == jax.__version__
    assert "wins: busy 8.000" in capsys.readouterr().out


@pytest.mark.parametrize(("rows", "status"), [(2, 0), (3, 1)], ids=["all pass", "one fails"])
def test_the_command_runs_then_reports(rows, status, page, monkeypatch):
    out = ["--out", str(page.with_name("results.json"))]
    monkeypatch.setitem(SUITES, "rule", Suite("a rule", lambda: iter(MADE_UP_RUN["rows"][:rows]), needs_gpu=False))
    monkeypatch.setattr(report, "PAGE", page)
    assert main(["rule", *out]) == status
    assert main(["report", *out]) == 0
    assert "**2.000**" in page.read_text()


@pytest.mark.parametrize(
    ("suite", "message"), [("gem", "no suite named gem;"), ("gemm", "found no GPU"), ("report", "does not exist")]
)
def test_the_command_says_what_it_cannot_do(suite, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit):
        main([suite, "--out", str(tmp_path / "absent.json")])
    assert message in capsys.readouterr().err
