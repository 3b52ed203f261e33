"""The report in Chromium. Set CHROMIUM to its path if it is not on PATH."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from predicting import exact_results
from scenes import ODD_LABELS, stripes, written
from small_runs import write_solo

import gtpipe

LAYERS = "masks", "boxes2d", "names", "boxes3d", "keypoints", "depth", "normals"


@pytest.fixture(scope="module")
def visit():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=path, args=offline)

        @contextlib.contextmanager
        def visit(file, width=1280):
            page, events = browser.new_page(viewport={"width": width, "height": 800}), []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda each: events.append(str(each)))
            page.on("request", lambda each: events.append(each.url))
            page.goto(file.as_uri())
            yield page
            assert events == [file.as_uri()]
            page.close()

        yield visit
        browser.close()


@pytest.fixture(scope="module")
def report(sample, tmp_path_factory):
    run = shutil.copytree(sample, tmp_path_factory.mktemp("report") / "solo")
    (run / "sequence.1/step0.camera.Normal.exr").unlink()
    return gtpipe.report(run, run.parent / "report.html", [{"use": "filter_objects", "min_pixels": 400}])


def shown(page):
    return [int(each.get_attribute("data-row")) for each in page.locator("#frames figure:visible").all()]


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_changes_the_image_and_goes_again(layer, visit, report):
    with visit(report) as page:
        for each in LAYERS:
            page.uncheck(f"input[name={each}]")
        image = page.locator(".stack").first
        bare = image.screenshot()
        page.check(f"input[name={layer}]")
        assert image.screenshot() != bare
        page.uncheck(f"input[name={layer}]")
        assert image.screenshot() == bare


def test_frames_are_picked_by_class_and_by_finding(visit, report, sample):
    with visit(report, 1600) as page:
        page.select_option("#by-class", "ball")
        balls = [row for row, each in enumerate(gtpipe.open(sample)) if "ball" in (b["label"] for b in each["boxes2d"])]
        assert shown(page) == balls != list(range(8))
        page.click("#findings summary:has-text('missing_file')")
        page.click("text=Show in the gallery")
        assert shown(page) == [4] and "Showing 1 of 8" in page.inner_text("#shown")
        before = page.locator(".stack:visible").first.bounding_box()["width"]
        page.click("#frames button:visible")
        assert page.locator(".stack:visible").first.bounding_box()["width"] > 1.5 * before
        page.select_option("#by-finding", "")
        assert shown(page) == list(range(8))


@pytest.mark.parametrize("width", [360, 1600])
def test_it_fits_the_window_and_every_image_loads(width, visit, report):
    with visit(report, width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.images.length > 50 && [...document.images].every(each => each.naturalWidth)")


def test_names_stay_text(visit, tmp_path):
    labels = ODD_LABELS | {13: "{script} <!--"}
    data = written(tmp_path / "<i>data", [stripes(labels) | {"run": "<u>"}], labels)
    with visit(gtpipe.report(data, tmp_path / "report.html")) as page:
        assert sorted(page.locator("#classes tbody th").all_inner_texts()) == sorted(labels.values())
        assert page.title() == "<i>data" and not page.locator("i, u, img[src=x]").count()
        page.select_option("#by-class", ODD_LABELS[12])
        assert shown(page) == [0]


def test_a_comparison_shows_percentages_and_its_names_stay_text(visit, tmp_path):
    def edit(frame):
        metric = {"@type": "type.unity.com/unity.solo.GenericMetric", "sensorId": ""}
        frame.metrics += [metric | {"id": "sky", "value": f"<u>{frame.number}"}, metric | {"id": "fog", "value": "<i>"}]

    run, labels = write_solo(tmp_path / "run", ["boxes"], edit=edit), {1: "crate", 2: "<u>", 3: "cone", 4: "cat"}
    other = written(tmp_path / "<i>real", [stripes(labels)], labels)
    with visit(gtpipe.report(run, tmp_path / "report.html", against=other), 360) as page:
        assert page.locator("#classes tbody tr:has-text('crate') td").all_inner_texts()[1:] == ["50.0 %", "25.0 %"]
        assert page.locator("#samples h3").all_inner_texts() == ["run", "<i>real"]
        assert page.locator("#randomizers tbody th").all_inner_texts() == ["<u>0", "<u>1", "<u>2"]
        assert page.locator("#colors figure:visible").count() == 4 and not page.locator("i, u").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_data_without_labels_has_a_clean_page(visit, tmp_path):
    data = gtpipe.write(tmp_path / "data", [{"x": 1}]).destination
    with visit(gtpipe.report(data, tmp_path / "report.html")) as page:
        assert "no labelled objects" in page.inner_text("#classes")


def test_predictions_are_drawn_beside_the_truth_and_their_names_stay_text(visit, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=12, labels={"crate": 1, "cone": 2, "<u>": 3})
    results = exact_results(gtpipe.open(run))
    results = [each | {"category_id": 3} if each["category_id"] == 2 else each for each in results]
    report = gtpipe.report(run, tmp_path / "report.html", predictions=results, classes=["crate", "cone", "<u>"])
    with visit(report, 360) as page:
        assert "class = 'cone'" in page.inner_text("#predictions") and not page.locator("u").count()
        assert page.locator(".matrix tbody tr:has-text('cone') td").all_inner_texts() == ["", "", "12", ""]
        true, predicted = page.locator(".worst figure").first.locator(".stack").all()
        assert true.locator("rect title").all_text_contents() == ["cone", "crate"]
        assert predicted.locator("rect title").all_text_contents() == ["0.90 <u>", "0.90 crate"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
