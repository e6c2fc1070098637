import base64
import io
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from report_jobs import (
    KEPT_PIXELS,
    KEPT_UNITS,
    amend,
    job,
    recalls,
    regression,
    run,
    small_program,
    trained,
    weights_only,
)

from bcdl.errors import BcdlError
from bcdl.report.canvas import Gallery, styled
from bcdl.report.details import breakdown, draw_details
from bcdl.report.figures import score_histograms
from bcdl.report.frontier import PUBLISHED_MNIST, Point, frontier, size_against_error
from bcdl.report.jobs import read_jobs
from bcdl.report.results import join
from bcdl.report.write import write_report
from bcdl.tasks.scores import Metrics

MARKUP = '<img src=x onerror="document.title=1">&amp; $\\frac$ {{ 7*7 }}'
NAMES = ["猫", "قطة", "बिल्ली", "</bdi><script>document.title=1</script>"]


def decoded(uri):
    return base64.b64decode(uri.partition(",")[2])


def colours(picture):
    return np.array(Image.open(io.BytesIO(decoded(picture.uri))).convert("RGB")).astype(int)


def details_of(folder):
    with styled():
        return draw_details(*join(read_jobs(folder)[0]), Gallery(), "run")


def test_the_frontier_holds_the_points_that_none_beats():
    points = [Point("", *pair) for pair in np.random.default_rng(0).integers(1, 30, (40, 2))]
    beaten = {
        b for a in points for b in points if a != b and a.size <= b.size and a.error <= b.error
    }
    assert frontier(points) == sorted(set(points) - beaten)


def test_labels_of_near_points_do_not_overlap():
    ours = [Point(f"method {n}", 3000 + 40 * n, 0.7 + n / 200, "lenet5") for n in range(3)]
    with styled():
        (axes,) = size_against_error([*ours, *PUBLISHED_MNIST]).axes
        boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) == len(ours) + len(PUBLISHED_MNIST)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("threshold", [0.37, 50.0, np.inf])
def test_histograms_count_every_score_on_its_side_of_the_threshold(threshold):
    score = np.append(np.random.default_rng(0).normal(size=500), [np.inf, -np.inf])
    (axes,) = score_histograms({"fc": score}, threshold).axes
    kept, pruned = (patch.get_data().values for patch in axes.patches)
    assert (kept.sum(), pruned.sum()) == ((score < threshold).sum(), (score >= threshold).sum())
    assert threshold == np.inf or not (kept * pruned).any()


def test_the_files_weights_are_drawn_where_they_came_from(tmp_path):
    details = details_of(run(tmp_path))
    signs = np.zeros((3, 12))
    signs[np.ix_(KEPT_UNITS, KEPT_PIXELS)] = np.sign(small_program().layers[0].weights.values)
    drawn = colours(details.weights[0])
    np.testing.assert_array_equal(np.sign(drawn[..., 2] - drawn[..., 0]), signs)
    assert (details.threshold, details.problems) == (1.5, [])


@pytest.mark.parametrize("make", [run, lambda folder: trained(job(folder, "train"))])
def test_the_map_shows_the_pixels_kept(tmp_path, make):
    drawn = colours(details_of(make(tmp_path)).inputs)
    assert drawn.shape == (3, 4, 3)
    assert np.flatnonzero(drawn[..., 0] < 255).tolist() == KEPT_PIXELS


def test_a_damaged_file_costs_only_its_own_pictures(tmp_path):
    run(tmp_path)
    (tmp_path / "model.bcdl").write_bytes(b"BC")
    (tmp_path / "posterior.npz").write_bytes((tmp_path / "posterior.npz").read_bytes()[:90])
    details = details_of(tmp_path)
    assert len(details.problems) == 2
    assert details.calibration


def test_a_folder_needs_a_job_but_not_a_finished_one(tmp_path):
    with pytest.raises(BcdlError, match="no jobs"):
        write_report(tmp_path, tmp_path)
    job(tmp_path / "a", "run", status="failed", error="No luck.")
    for path in write_report(tmp_path, tmp_path)[:2]:
        assert b"No luck." in path.read_bytes()


def test_a_regression_is_not_shown_as_a_classifier(tmp_path):
    page = write_report(regression(tmp_path), tmp_path)[0].read_text("utf-8")
    for wanted in ("Unexplained", "RMSE and R² by output", "0.00123", "5,432.1", "Outputs"):
        assert wanted in page
    for unwanted in ("Test error", "Calibration", "Classes", "cannot be shown"):
        assert unwanted not in page


@pytest.mark.slow
def test_missing_and_infinite_figures_cost_only_themselves(tmp_path):
    weights_only(tmp_path / "a")
    amend(run(tmp_path / "b") / "compress.json", test_error=np.nan, threshold=np.inf)
    page = write_report(tmp_path, tmp_path)[0].read_text("utf-8")
    assert "400 B, unchecked" in page
    assert "1,000 B" in page
    assert 'class="warning"' not in page


def test_of_very_many_classes_the_worst_are_shown():
    recall = {str(number): 100 - number / 10 for number in range(1000)}
    _, rows, total = breakdown(None, Metrics(1, recall=recall))
    assert (rows[0][0], len(rows), total) == ("999", 100, 1000)


@pytest.mark.slow
def test_the_report_needs_no_torch():
    code = "import sys, bcdl.report.write; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path, browser):
    runs = tmp_path / "runs"
    run(runs / "0", 1000)
    run(runs / "1", 2000, seed=1)
    odd = {"model": MARKUP, "net": "猫\x01", "data": "npz"}
    run(runs / "猫 & co", names=NAMES, layer=MARKUP, choices=odd, overrides=[MARKUP])
    amend(runs / "猫 & co" / "compress.json", test_metrics=recalls(**dict.fromkeys(NAMES, 75)))
    job(runs / "3", "run", status="failed", error=MARKUP)
    report, *_ = write_report(runs, tmp_path / "out")

    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert (page.title(), complaints) == ("bcdl report: runs", [])
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    assert page.locator("[data-metric=bytes]").first.inner_text().split() == ["1,500", "±", "707"]
    assert page.locator("#results .name a").all_inner_texts() == ["sparse_vd", MARKUP]
    assert MARKUP in page.inner_text("#absent")
    mnist, other = (decoded(i.get_attribute("src")) for i in page.locator("#frontier img").all())
    assert b"Oktay 2020" in mnist
    assert b"Havasi" not in mnist  # LeNet-5 only
    assert b"Oktay" not in other
    assert "猫".encode() in other

    last = page.locator("details").last
    last.locator("summary").click()
    for part in (".histograms", ".matrices", ".inputs", ".layers", ".calibration"):
        assert last.locator(part).is_visible()
    assert last.locator(".classes bdi").all_inner_texts() == NAMES
    assert last.locator(".breakdown td").all_inner_texts() == [
        cell for name in NAMES for cell in (name, "75.0%")
    ]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
