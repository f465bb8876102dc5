import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from burnish.metrics.measurement import Measurement
from burnish.tracking.history import JobRecord
from burnish.views import charts, report

ODD_NAMES = [
    "cost_$1_or_$2",
    r"$\nonsense{$",
    "_private",
    "<script>&amp;",
    "日本語",
    "a-name-of-far-more-than-fifteen-letters",
]


def job(stage, *after):
    return JobRecord(stage=stage, product="model", folder=f"out/toy/{stage}", after=list(after), outcome="ran")


def texts(chart):
    return [element.text for element in ElementTree.fromstring(chart.svg).findall(".//{*}text")]


def measured(*values):
    measurement = Measurement()
    for row, value in enumerate(values):
        measurement.series("test", "reward").add(str(row), row, value)
    return measurement


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_are_drawn_as_typed_whatever_the_users_matplotlibrc_says():
    summaries = dict.fromkeys(ODD_NAMES, measured(0, 1, 1).series("test", "reward").summary())
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        drawn = charts.graph({name: job(name) for name in ODD_NAMES}), charts.whiskers("reward", summaries)
        assert matplotlib.rcParams["svg.fonttype"] == "path"
    for chart in drawn:
        assert set(ODD_NAMES) <= set(texts(chart))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_long_curve_stays_small_and_a_single_point_is_drawn():
    assert len(charts.curve("loss", [(step, step % 7) for step in range(100_000)]).svg) < 20_000
    assert "3" in texts(charts.curve("loss", [(3, 0.5)]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_page_refers_to_nothing_outside_itself_and_masks_secrets_in_its_charts(monkeypatch):
    monkeypatch.setenv("API_KEY", "sk-0123456789abcdef")
    # One score that is not 0 or 1 has no interval.
    models = {"<b>base</b>": measured(0, 1, 0), "sk-0123456789abcdef": measured(2.5)}
    page = report.page(title="toy", facts=[], results=[report.results_section("eval", "test", models)])
    assert ">***</text>" in page and ">&lt;b&gt;base&lt;/b&gt;</text>" in page
    assert "<b>base" not in page and "sk-0123" not in page
    assert not re.search(r'(src|href)=(?!"#)|url\((?!#)', page)


def test_matplotlib_is_imported_only_to_draw_and_pyplot_never():
    program = (
        "import sys\n"
        "from burnish.views import charts, report\n"
        "assert 'matplotlib' not in sys.modules\n"
        "charts.curve('loss', [(1, 2.0), (2, 1.0)])\n"
        "assert 'matplotlib' in sys.modules and 'matplotlib.pyplot' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
