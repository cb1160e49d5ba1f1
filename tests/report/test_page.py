"""The pages in Chromium, on synthetic results with cases that are rare in real runs."""

import math
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

from tests.report.sample import (
    HOSTILE,
    TRACEBACK,
    compiled,
    every_kind,
    every_view,
    hostile,
    linted,
    profiled,
    trained,
    write_output,
    write_page,
)
from torchtitan_lite.cli.main import main
from torchtitan_lite.results.model import Change, ChangedLines, Divergence, OldSide, RunResult

VIEWS = [f"view={name}" for name in ("tests", "coverage", "timeline", "artifacts")]


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def facts(card):
    return dict(zip(card.locator("dt").all_inner_texts(), card.locator("dd").all_inner_texts(), strict=True))


@pytest.mark.parametrize(("width", "theme"), [(1200, "light"), (360, "dark")])
def test_every_view_is_drawn_and_fits_the_window(visit, report, width, theme):
    visit(report).set_viewport_size({"width": width, "height": 800})
    for address in [*VIEWS, *(f"test={test.name}" for test in every_view().tests)]:
        page = visit(report, f"{address}&theme={theme}")
        assert page.locator(".undrawn, #without-script, [role=alert]").count() == 0, address
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_a_change_shows_its_place_and_its_lines_as_text(visit, tmp_path):
    lines = ChangedLines(file="model.py", line=7, removed=["x = old()"], added=[HOSTILE])
    change = Change(verdict="changed", step=2, stage="forward", module="mlp", module_class="MLP", lines=[lines])
    result = RunResult(tests=[trained("t", "failed", change=change)], against=OldSide(label="main"))
    page = visit(write_page(result, tmp_path), "test=t")
    card = panel(page, "Change")
    assert facts(card) == {"First step": "2", "Stage": "forward", "Module": "mlp (MLP)"}
    expect(card.locator("pre .bad")).to_contain_text("x = old()")
    assert card.locator("pre .good").count() == 1 and card.locator("pre .good *").count() == 0


def test_coverage_and_sizes_stay_true_under_a_filter(visit, report):
    page = visit(report, "view=coverage")
    expect(page.locator(".coverage .notice")).to_have_text("No passing test of this run covers tp.")
    covering = sum(test.status == "passed" and "fsdp" in test.features for test in every_view().tests)
    page.get_by_role("button", name="failed 4").click()
    expect(page.locator(".coverage .notice")).to_have_text("No passing test of this run covers tp.")
    expect(page.locator("th.cell").first).to_have_text(f"fsdp{covering}")
    page.get_by_role("link", name="Artifacts").click()
    assert facts(page.locator("section.card")) == {"Listed tests": "128 kB", "All artifacts of this run": "577 kB"}


def test_a_narrow_window_hides_no_name_and_no_column(visit, report):
    page = visit(report)
    page.set_viewport_size({"width": 390, "height": 500})
    expect(page.locator("td[data-label=Ranks]").first).to_be_visible()
    for view in ("timeline", "coverage"):
        names = visit(report, f"view={view}").get_by_role("link", name="hsdp_with")
        is_cut = "links => links.map(link => link.parentNode.scrollWidth > link.parentNode.clientWidth)"
        assert names.evaluate_all(is_cut) == [False, False]
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    page.locator(".coverage .scroll").evaluate("pane => pane.scrollIntoView()")
    assert page.locator(".coverage .scroll").evaluate("pane => pane.scrollTop") > 0
    expect(page.locator("th.cell").first).to_be_in_viewport(ratio=0.9)
    waits = panel(visit(report, "test=compiles"), "Cache waits")
    expect(waits.locator(".scroll.overflows")).to_have_count(1)


def test_flaky_interrupted_and_expected_failures_explain_themselves(visit, report):
    for name, text in [
        ("flaky", "Attempt 1, 0 s: port in use"),
        ("cut", "The run ended before this test finished."),
        ("known", "a bug in torch"),
    ]:
        expect(visit(report, f"test={name}").locator("article.failure")).to_contain_text(text)


def test_graph_breaks_and_cache_waits(visit, report):
    page = visit(report, "test=compiles")
    expect(panel(page, "Compile").locator("tr", has_text="call to print")).to_have_text(
        "train.py:7call to printranks 0, 1"
    )
    expect(panel(page, "Cache waits").locator("tbody td")).to_contain_text(["0", "fx_graph get", "1.5 s"])


def test_a_pipeline_has_a_lane_for_each_stage(visit, report):
    profile = panel(visit(report, "test=pipeline"), "Profile")
    expect(profile.locator(".lane:not(.axis) > :first-child")).to_have_text(["rank 0", "stage 0", "rank 1", "stage 1"])
    assert facts(profile)["Pipeline idle"] == "25.0%"


def test_a_long_test_shows_its_first_bad_step_and_a_zoom_can_be_reset(visit, report):
    page = visit(report, "test=long&section=Training")
    expect(panel(page, "Training")).to_contain_text("of 2,000 steps are shown")
    reset, box = page.get_by_role("button", name="Reset zoom"), page.locator(".u-over").first.bounding_box()
    expect(reset).to_have_count(0)
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 50, steps=2)
    page.mouse.up()
    reset.first.click()
    expect(reset).to_have_count(0)
    page.get_by_text("Values and errors by step").click()
    page.get_by_role("button", name="Show all").click()
    expect(page.locator(".steps tr.bad td").first).to_have_text("1501")


def test_the_table_of_steps_has_the_reference_and_the_errors(visit, report):
    page = visit(report, "test=diverges")
    page.get_by_text("Values and errors by step").click()
    row = dict(zip(*(page.locator(f".steps {cells}").all_inner_texts() for cells in ("th", "tr.bad td")), strict=True))
    assert float(row["Loss"]) == pytest.approx(1.02 * float(row["Loss of reference"]))
    assert (row["Step"], row["loss error"], row["lr error"]) == ("4", "2%", "0")


def test_max_error_includes_the_update_and_names_its_step(visit, report):
    cell = visit(report, "q=fsdp+cp").locator("td[data-label='Worst difference from a reference']")
    expect(cell).to_have_text("≈0.0038% update, step 6, tolerance 0.1%")


def test_each_job_has_its_own_curve(visit, report):
    page = visit(report, "test=two_jobs")
    expect(page.locator("main")).to_contain_text("peak memory 12.5 MB (without torch's import)")
    has_curve_at = """step => {
        const [chart] = openCharts, { top, height } = chart.bbox;
        const column = new OffscreenCanvas(1, height).getContext("2d");
        column.drawImage(chart.ctx.canvas, -Math.round(chart.valToPos(step, "x", true)), -top);
        const { data } = column.getImageData(0, 0, 1, height);
        return data.some((red, at) => at % 4 === 0 && data[at + 2] > red + 100 && data[at + 3] > 100);
    }"""
    assert [page.evaluate(has_curve_at, step) for step in (4.3, 5.3, 6.3)] == [True, False, True]


def test_a_lint_is_shown_once_with_its_docs(visit, report):
    page = visit(report, "test=linted")
    expect(page.get_by_text("train on the same samples")).to_have_count(1)
    panel(page, "Lints").get_by_text("About same_data").click()
    expect(panel(page, "Lints").get_by_text("Give each rank its own share")).to_be_visible()
    expect(page.locator(".notice")).to_have_text(["the cache was slow"])
    expect(visit(report, "q=same_data").locator("tbody a")).to_have_text(["linted"])


def test_replay_shows_the_first_wrong_layer_and_its_measured_tolerance(visit, report):
    page = visit(report, "test=replayed")
    shown = facts(page.locator("article.failure"))
    assert (shown["First wrong module"], shown["Estimated error at that step"]) == ("layers.3.attention", "≈5%")
    expect(panel(page, "Layers").locator("canvas")).to_have_count(1)
    expect(panel(page, "Layers").locator("tr.bad").first).to_have_text("26layers.3.attention5%0.001%backward")
    expect(panel(page, "Training")).to_contain_text("Tolerance of gradient: measured by perturbing the weights")
    page.get_by_text("Values and errors by step").click()
    # Step 1 is over the fixed tolerance, but within the measured one.
    expect(page.locator(".steps b.bad")).to_have_text(["≈5%", "≈20%"])


def test_what_was_observed_the_validation_loss_and_the_expert_loads(visit, report):
    page = visit(report, "test=experts")
    expect(page.locator(".chip")).to_contain_text(["fsdp2", "2 shards", "bfloat16", "4 backward passes a step"])
    expect(page.get_by_role("img", name="validation_loss by step")).to_contain_text("one rank")
    expect(page.locator(".experts td[data-label='Share of tokens']")).to_have_text(["10.0%", "40.0%", "30.0%", "20.0%"])


def test_cached_and_emulated_tests_are_marked(visit, report):
    expect(visit(report, "test=reused").locator("h1")).to_have_text("reused passed cached cuda_on_cpu")
    expect(visit(report, "test=on gpu").locator("main")).to_contain_text("900 MB (allocated on the GPU)")
    expect(visit(report, "view=timeline").locator(".lanes")).not_to_contain_text("reused")


def test_a_long_log_opens_at_its_exception(visit, tmp_path):
    frames = '  File "train.py", line 9, in step\n    call()\n' * 40
    log = "before\n" * 500 + TRACEBACK.replace("ValueError", frames + "ValueError") + "after\n" * 500
    page = visit(write_page(RunResult(tests=[trained("t", "failed")]), tmp_path, log), "test=t")
    page.get_by_role("link", name="Logs", exact=True).click()
    expect(page.locator(".error-line")).to_have_text("ValueError: no such batch")
    expect(page.locator(".error-line")).to_be_in_viewport()


def test_a_non_finite_error_is_not_shown_as_no_difference(visit, tmp_path):
    test = trained("t", "failed", reason="it must be exact", divergence=Divergence(step=9, quantity="lr"))
    test.comparisons[0].series[2].errors[8:] = [math.inf, math.nan]
    page = visit(write_page(RunResult(tests=[test]), tmp_path), "test=t")
    expect(page.locator(".charts.small figcaption").last).to_have_text("lr tolerance 0")
    expect(page.locator("main")).not_to_contain_text("No difference")
    expect(visit(tmp_path / "report.html").locator("thead")).not_to_contain_text("Worst difference")


def test_markup_stays_text(visit, tmp_path):
    report = write_page(hostile(), tmp_path, HOSTILE)
    changed = hostile()
    changed.tests[0].steps[3].loss = 0.5
    main(["compare", str(write_output(changed, tmp_path / "<b>old")), str(tmp_path)])
    test_address = urlencode({"test": HOSTILE}, quote_via=quote)
    for file, address in [(tmp_path / "compare.html", ""), *((report, one) for one in [*VIEWS, test_address])]:
        page = visit(file, address)
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        expect(page.locator("main")).to_contain_text("</script><script>window.ran=1</script><img src=x")
    expect(page.locator(".log")).to_contain_text("<img src=x onerror=window.ran=1>")


def test_data_that_cannot_be_drawn_breaks_only_its_own_panel(visit, report, tmp_path):
    damaged = tmp_path / "report.html"
    damaged.write_text(report.read_text().replace('"ops":[', '"ops":7,"lost":['))
    page = visit(damaged, "test=pipeline")
    expect(page.locator("section:has(.undrawn) h2")).to_have_text(["Profile"])
    expect(page.locator("canvas")).to_have_count(4)


def test_a_viewer_that_blocks_scripts_still_shows_each_failure(browser, report):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(report.as_uri())
        expect(page.locator(".failure h2")).to_contain_text(["failed diverges", "timeout hangs", "failed crashes"])
        expect(page.locator(".failure").nth(1)).to_contain_text("rank 1 is stuck in load_batch")


def test_the_comparison_shows_each_kind_of_change_and_links_to_the_tests(visit, tmp_path):
    old, new = write_page(every_kind(), tmp_path / "old #1"), every_kind()
    new.tests[0] = trained("fsdp+cp")
    new.tests[1] = trained("pipeline", drift_from=6)
    new.tests[2].compile = compiled(graph_breaks=0)
    new = write_page(new, tmp_path / "new")
    assert main(["compare", str(old.parent), str(new.parent)]) == 1
    page = visit(new.with_name("compare.html"))
    expect(panel(page, "Regressions")).to_contain_text("first differs at step 6")
    expect(panel(page, "Improvements").locator("td")).to_contain_text(["compiles", "graph breaks", "1 → 0"])
    expect(panel(page, "Other changes").locator("tbody tr")).to_contain_text(["absent → passed", "passed → absent"])
    expect(page.locator("section:has(canvas) h2")).to_have_text(["pipeline"])
    for name, report in [("fsdp+cp", new), ("plain", old)]:
        visit.opened.add(report.as_uri())
        page.get_by_role("link", name=name).click()
        expect(page.locator("h1")).to_have_text(f"{name} passed")
        assert page.url.startswith(report.as_uri())
        page.go_back()


def test_a_narrow_window_shows_a_whole_cause_every_tab_and_unbroken_numbers(visit, tmp_path):
    reason = "the gradient differs by 1.5e-07 and " * 20 + "this is the fix"
    divergence = Divergence(step=4, quantity="gradient", stage="reduction")
    test = trained("bad", "failed", drift_from=4, reason=reason, divergence=divergence, profile=profiled())
    test.checks[0].steps = [(1, 10)]
    page = visit(file := write_page(RunResult(tests=[test, linted()]), tmp_path))
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("h1")).to_contain_text("1 lint")
    assert page.locator(".cause").evaluate("cause => cause.scrollHeight <= cause.clientHeight")
    assert page.locator(".cause .figure").evaluate_all("all => all.map(one => one.getClientRects().length)") == [1] * 20
    visit(file, "test=bad")
    assert max(page.locator(".tabs a").evaluate_all("all => all.map(a => a.getBoundingClientRect().right)")) <= 375
    expect(page.get_by_role("list", name="Stages").locator("[aria-current]")).to_have_text("reduction")
    for text in ("against one rank", "steps 1\N{EN DASH}10"):
        expect(panel(page, "Checks")).to_contain_text(text)


def test_the_comparison_marks_each_curve_where_it_differs_and_its_links_keep_the_theme(visit, tmp_path):
    changed = trained("plain")
    for step in changed.steps[4:]:
        step.grad_norm *= 2
        step.loss *= 2 if step.step > 5 else 1
    for name, test in [("old", trained("plain")), ("new", changed)]:
        write_page(RunResult(tests=[test]), tmp_path / name)
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 1
    page = visit(tmp_path / "new" / "compare.html")
    assert page.evaluate("embedded('curves')[0].first") == {"loss": 6, "grad_norm": 5}
    page.get_by_role("button", name="Dark theme").click()
    links = page.locator("main a").evaluate_all("all => all.map(a => a.hash)")
    assert links and set(links) == {"#test=plain&theme=dark"}
    page.set_viewport_size({"width": 375, "height": 700})
    page.locator("#pairs .scroll").evaluate("pane => { pane.scrollLeft = pane.scrollWidth }")
    assert page.locator("#pairs tbody a").first.bounding_box()["x"] >= 0
