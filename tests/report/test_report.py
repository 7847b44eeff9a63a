import re
import shutil

import dspy
import pytest

from aupair_dspy import Afresh, Portfolio, Repair, Resample, SetupError, StorageError, Verdict
from aupair_dspy.report import Report
from report import large
from report.scripted import SKILLS, Lessons, Page, Pupil, compile_lessons, lessons, model


def page(folder):
    return Page(Report(folder).html)


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def stop_at(calls):
    def before_call(count):
        if count >= calls:
            raise dspy.LMAuthError("The key has expired.")

    return before_call


def reloaded(folder):
    compiled = Portfolio(dspy.Predict("question -> answer"), Lessons())
    compiled.load(folder / "portfolio.json")
    compiled.run_dir = folder
    return compiled


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lessons")
    with model():
        compiled = compile_lessons(folder, seed=1)  # Under some seeds the nearest examples win, and show no pair.
        evaluation = compiled.evaluate(lessons(100, 140))
    return folder, compiled, evaluation, page(folder)


@pytest.fixture
def folder(evaluated, tmp_path):
    return shutil.copytree(evaluated[0], tmp_path / "run")


def test_the_held_out_result_comes_first_with_intervals_and_cost(evaluated):
    _, compiled, evaluation, shown = evaluated
    assert shown.all("section")[0] == shown["#verdict"]
    assert shown["h1"] == "AuPair is ahead of best-of-3 and one call."
    assert "40 held-out problems" in shown[".lede"]
    assert f"{sum(compiled.summary.calls.values())} calls and ${compiled.summary.cost:.2f}" in shown[".lede"]
    for card, result in zip(shown.all(".card"), evaluation.rows.values(), strict=True):
        assert f"{result.accuracy:.1%}" in card
        assert f"${1000 * result.cost:.2f} for 1,000 problems" in card
    lead = evaluation.aupair.lead(evaluation.best_of_n)
    assert f"{100 * lead.mean:+.1f} points: ahead 95% interval {100 * lead.low:+.1f} to" in shown[".leads"]


def test_a_difference_inside_the_interval_is_called_that(folder):
    next(folder.glob("evaluation-*.jsonl")).unlink()
    with model():
        assert reloaded(folder).evaluate(lessons(100, 101)).aupair.accuracy == 1
    shown = page(folder)
    assert shown["h1"] == "AuPair is not clearly different from best-of-3 or one call."
    assert "+100.0 points: no clear difference" in shown[".leads"]
    assert "inside the interval" in shown[".leads"]


def test_a_portfolio_that_does_harm_is_called_behind(tmp_path):
    class Contrary(Lessons):
        def score(self, example, prediction):
            return Verdict(float(prediction.answer == "it is wrong"))

    with model():
        pairs = compile_lessons(None).candidates[:3]
        compiled = Portfolio(dspy.Predict("question -> answer"), Contrary(), moves=[Afresh([p]) for p in pairs])
        compiled.run_dir = tmp_path
        compiled.save(tmp_path / "portfolio.json")
        compiled.evaluate(dspy.Example(question=f"#{k}").with_inputs("question") for k in range(100, 130))
    assert page(tmp_path)["h1"].startswith("AuPair is behind best-of-")


def test_each_n_has_its_score_and_cost(evaluated):
    _, _, evaluation, shown = evaluated
    for result in evaluation.curves["AuPair"]:
        assert f"{result.n}{result.accuracy:.1%}{result.calls:.2f}${1000 * result.cost:.2f}" in shown["#curves"]
    assert "dollars for 1,000 problems" in shown.all("figure")[1]


def test_chosen_pairs_are_diffs_with_the_problems_that_they_alone_settled(evaluated):
    _, compiled, _, shown = evaluated
    assert len(compiled.pairs) >= 2
    assert len(shown.all(".diff")) >= len(compiled.pairs)
    assert shown.all("mark")[:2] == ["wrong", "right"]
    checked = 0
    for move, choice in zip(compiled.moves, shown.all(".choice"), strict=False):
        if len(move.fixed) == 1 and "alone" in choice:
            settled = [int(number) for number in re.findall(r"#(\d+)", choice.partition("It alone settled")[2])]
            assert {number % SKILLS for number in settled} == {int(move.fixed[0].text[1:]) % SKILLS}
            checked += 1
    assert checked


def test_spending_agrees_with_the_summary(evaluated):
    _, compiled, _, shown = evaluated
    rows = shown.all("tr")
    for phase, calls in compiled.summary.calls.items():
        assert any(row.startswith(f"{phase} {calls}") for row in rows)
    assert any(row.startswith("evaluation") for row in rows)


def test_failing_problems_show_each_attempt_and_both_kinds_of_feedback(evaluated):
    failures = evaluated[3].all(".failure")
    assert [failure.split()[0] for failure in failures] == ["#109", "#119", "#129", "#139"]
    for words in ("it is wrong", "verifier's words", "scorer's words", "delivered", *map(str, evaluated[1].moves)):
        assert words in failures[0]


def test_the_leading_evaluation_is_held_out_on_the_same_model_whatever_came_later(folder):
    compiled = reloaded(folder)
    with model("scripted/other", learns=False):
        compiled.evaluate(lessons(100, 160))
    with model():
        compiled.evaluate(lessons(0, 30))
        compiled.evaluate(lessons(200, 205))
        compiled.n = 1
        compiled.evaluate(lessons(100, 150))
        compiled.plan.moves, compiled.n = [Resample(), Repair(), Resample()], 3
        compiled.evaluate(lessons(100, 150))
    shown = page(folder)
    assert shown[".lede"].startswith("Right answers on 40 held-out problems. The compile")
    for words in ("not the model of the compile", "optimistic", "5 held-out", "n = 1, where", "not the saved"):
        assert words in shown["#evaluations"]
    assert "No price is known" in shown["#spending"]


def test_a_teacher_does_not_make_the_evaluation_another_models(tmp_path):
    with model():
        teacher = dspy.LM("scripted/teacher", engine=Pupil(), cache=False)
        compile_lessons(tmp_path, teacher=teacher, max_calls=60).evaluate(lessons(100, 105))
    assert page(tmp_path)[".lede"].startswith("Right answers on 5 held-out problems. The compile")


def test_figures_that_are_not_held_out_are_called_optimistic(folder):
    next(folder.glob("evaluation-*.jsonl")).unlink()
    shown = page(folder)
    assert shown["h1"] == "This portfolio has no held-out score yet."
    assert "optimistic" in shown["#verdict"]
    assert {failure.split()[0] for failure in shown.all(".failure")} >= {"#19", "#29", "#9"}
    assert "it is right" not in shown["#failures"]
    with model():
        reloaded(folder).evaluate(lessons(0, 30))
    assert page(folder)["h1"].startswith("Optimistic, not held out")


def test_a_raised_cap_from_interruption_to_a_new_portfolio(tmp_path):
    with model():
        first = compile_lessons(tmp_path, max_calls=20)
        first.evaluate(lessons(100, 110))
    assert "capped" in page(tmp_path)["#verdict"]
    with model(before_call=stop_at(30)), pytest.raises(dspy.LMError):
        compile_lessons(tmp_path)
    shown = page(tmp_path)
    assert f"earlier stage, which ended after {sum(first.summary.calls.values())} calls" in shown["#verdict"]
    assert "1 failed request" in shown["#spending"]
    with model():
        compile_lessons(tmp_path, max_calls=20)
        assert "earlier stage" not in page(tmp_path)["#verdict"]
        assert compile_lessons(tmp_path).moves != first.moves
    shown = page(tmp_path)
    assert shown["h1"] == "This portfolio has no held-out score yet."
    assert "not the saved portfolio" in shown["#evaluations"]


def test_a_folder_that_is_being_written_is_read_and_left_alone(tmp_path):
    pages = {}

    def look(count):
        if count in (1, 10, 100):
            before = contents(tmp_path)
            pages[count] = page(tmp_path)
            assert contents(tmp_path) == before

    with model(before_call=look):
        compile_lessons(tmp_path, max_calls=200)
    for count, shown in pages.items():
        assert shown["h1"] == "The compile has not finished."
        assert f"has taken {count} call" in shown[".lede"]
    assert pages[10][".failure"].startswith("#")
    assert pages[100].all(".diff")
    assert re.search(r'after "#\d+"', pages[100]["#map"])


def test_a_journal_cut_anywhere_gives_a_report(folder):
    (folder / "portfolio.json").unlink()
    journal = folder / "journal.jsonl"
    whole = journal.read_bytes()
    assert "portfolio is missing" in page(folder)["h1"]
    for size in (0, 5, whole.index(b"\n") + 1, len(whole) // 9, len(whole) // 2, len(whole) - 1):
        journal.write_bytes(whole[:size])
        assert page(folder)["h1"] == "The compile has not finished."


def test_an_interrupted_evaluation_is_paid_for_but_gives_no_score(folder):
    next(folder.glob("evaluation-*.jsonl")).unlink()
    with model(before_call=stop_at(20)), pytest.raises(dspy.LMError):
        reloaded(folder).evaluate(lessons(100, 140), num_threads=1)
    shown = page(folder)
    assert "no held-out score" in shown["h1"]
    assert "unfinished evaluation 20" in shown["#spending"]


def test_the_papers_recipe_lines_up_steps_rows_and_partial_credit(evaluated, tmp_path):
    with model():
        compiled = compile_lessons(tmp_path, domain=Lessons(credit=0.5), method="paper", pairs=evaluated[1], n=2)
        evaluation = compiled.evaluate(lessons(100, 120))
    shown = page(tmp_path)
    assert shown[".lede"].startswith("Mean score on")
    assert f"{evaluation.aupair.score:.1%}" in shown[".ours"]
    assert f"By right answers, AuPair has {evaluation.aupair.accuracy:.1%}" in shown["#verdict"]
    assert shown.all(".choice")[0] == "1 answer with no example"
    assert f"+{100 * compiled.summary.steps[0].gain:.1f} points" in shown.all(".choice")[1]
    assert "not used unless n is raised" in shown.all(".choice")[2]
    assert shown[".chosen"].startswith(f"2 {compiled.moves[1]}")


@pytest.mark.parametrize("n", [1, 3])
def test_a_compile_that_found_nothing_says_so(tmp_path, n):
    with model("scripted/unpriced", learns=False):
        compiled = compile_lessons(tmp_path, n=n, max_calls=80)
        compiled.evaluate(lessons(100, 110))
    shown = page(tmp_path)
    assert "not clearly different" in shown["h1"]
    assert compiled.summary.notes[0] in shown["#verdict"]
    assert "at an unknown price" in shown[".lede"]
    assert "$" not in shown["main"]


def test_save_writes_the_report_and_nothing_else(folder, tmp_path):
    before, report = contents(folder), Report(str(folder))
    assert report.save() == folder / "report.html"
    after = contents(folder)
    assert after.pop("report.html")[0].decode() == report.html == Report(folder).html
    assert after == before
    assert report.save(tmp_path / "new" / "page.html").read_text(encoding="utf-8") == report.html
    with pytest.raises(SetupError, match="html"):
        report.save(folder / "journal.jsonl")
    with pytest.raises(StorageError, match="cannot be written"):
        report.save(folder)


def test_what_is_no_run_is_refused(folder, tmp_path):
    for path in (tmp_path, tmp_path / "absent", folder / "portfolio.json"):
        with pytest.raises(StorageError, match="holds no run"):
            Report(path)
    with pytest.raises(SetupError, match="run_dir"):
        Report(None)
    journal = folder / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"selection", b"Selection", 1))
    with pytest.raises(StorageError, match="damaged at line"):
        Report(folder)


@pytest.mark.parametrize("finished", [True, False])
def test_text_that_swells_cannot_make_the_page_large(tmp_path, finished):
    large.write(tmp_path, 2600, text=lambda draw: f"{draw.random()}" + '"\x01&' * 700, finished=finished)
    html = Report(tmp_path).html
    assert len(html.encode()) < 5e6
    assert "Left out to keep the page small" in html
