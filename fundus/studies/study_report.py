"""Write a study's HTML report and files. The report contains no patient image, image name or patient id."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from fundus import __version__
from fundus.core.console import print_message, show_table
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.report.rendering.document import Document, render_figure
from fundus.report.rendering.table import Table
from fundus.studies import charts
from fundus.studies.claims import build_claims_table
from fundus.studies.results import StudyResults
from fundus.studies.static_cells import format_network_name
from fundus.studies.study import FigureSpec
from fundus.studies.table_metadata import build_table_metadata
from fundus.studies.tables import build_study_table


def write_study_report(results: StudyResults) -> None:
    """Print the tables, and write the report and its files unless they are up to date."""
    config, study = results.config, results.config.study
    tables = [build_study_table(name, spec, results) for name, spec in study.tables.items()]
    tables = [replace(table, title=_format_numbered_title(table.name, table.title)) for table in tables]
    claims = build_claims_table(results)
    for table in [*tables, claims]:
        _print_table(table, with_footnote=len(tables) == 1 and table is not claims)
    metadata = build_table_metadata(study.list_queries(), results)
    if len(tables) > 1:
        print_message("\n".join(f"{key}: {value}" for key, value in metadata.items()))

    stem = "_".join(study.tables) if config.settings.table else "report"
    page = Document(config.out / f"{stem}.html", study.title, table_directory=".", numbered=False)
    fingerprint_path = config.out / ".drawn"
    content = [__version__, stem, study.model_dump(mode="json"), [table.to_markdown() for table in [*tables, claims]]]
    current_fingerprint = compute_fingerprint([content, _list_output_files(config.out)])
    if not fingerprint_path.exists() or fingerprint_path.read_text() != current_fingerprint:
        page.add_paragraph(_summarize_study(claims, metadata), "answer")
        page.add_paragraph(f"The protocol is that of: {study.paper}")
        page.add_paragraph(f"Departures from the paper. {metadata['Departures']}", "caution")
        for name in results.failures:
            page.add_paragraph(f"The job {name} failed, so its cells have no numbers.", "caution")
        page.add_table(replace(claims, name=f"{stem}_claims") if config.settings.table else claims)
        page.add_heading("Tables")
        for table in tables:
            page.add_table(table)
        if study.figures:
            page.add_heading("Figures")
        for name, spec in study.figures.items():
            _add_figure(page, name, spec, results)
        page.add_heading("Jobs")
        page.add_table(_build_job_table(f"{stem}_jobs" if config.settings.table else "jobs", results))
        page.write_html()
        write_atomic(fingerprint_path, compute_fingerprint([content, _list_output_files(config.out)]))
    print_message(f"The page is {page.path}")


def _list_output_files(output_directory: Path) -> list[str]:
    return sorted(
        file.name
        for subdirectory in ("", "figures", "pictures")
        for file in (output_directory / subdirectory).glob("[!.]*")
    )


def _format_numbered_title(name: str, title: str) -> str:
    """Prefix `title` with the paper's number: `table3` is Table 3, and `table_pretraining` has no number."""
    kind = "table" if name.startswith("table") else "figure"
    return title if name[len(kind)] == "_" else f"{kind.title()} {name[len(kind) :]}. {title}"


def _print_table(table: Table, with_footnote: bool) -> None:
    if table.rows:
        print_message(table.title)
        show_table(table.columns, [["\n".join(lines) for lines in row] for row in table.format_rows()])
        if with_footnote:
            print_message(f"{table.footnote}\n")


def _summarize_study(claims: Table, metadata: dict[str, str]) -> str:
    summary = f"Cohort: {metadata['Cohort']}. Scale: {metadata['Scale']}."
    if not claims.rows:
        return summary
    counts = Counter(row["Verdict"] for row in claims.rows)
    verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("supported", "contradicted", "undecided"))
    return f"{summary} Tests of the claims: {verdicts}."


def _add_figure(page: Document, name: str, spec: FigureSpec, results: StudyResults) -> None:
    caption = f"{_format_numbered_title(name, spec.title)}. {spec.note}".strip()
    panel_jobs = charts.collect_panel_jobs(spec, results)
    if not panel_jobs:
        page.add_paragraph(f"{caption} Not run.", "note")
    elif spec.kind in charts.PLOT_FUNCTIONS:
        page.add_figure(name, figure := charts.PLOT_FUNCTIONS[spec.kind](panel_jobs), caption)
        if figure is None:
            page.add_paragraph(f"{caption} These images give no data to plot.", "note")
    else:
        page.add_paragraph(f"{caption} {_write_image_figure(name, spec, panel_jobs, results)}", "note")


def _write_image_figure(name: str, spec: FigureSpec, panel_jobs: charts.JobsByPanel, results: StudyResults) -> str:
    """Write a figure of patient images to `pictures/`, and return the note that replaces it in the report."""
    from fundus.studies.example_figures import plot_image_figure  # imports torch

    try:
        figure = plot_image_figure(spec, panel_jobs)
    except UserError as error:  # a backbone without feature maps must not prevent the report
        return str(error)
    if figure is None:
        return "No image matches the selection."
    (results.config.out / "pictures").mkdir(0o700, exist_ok=True)
    write_atomic(results.config.out / "pictures" / f"{name}.png", render_figure(figure, "png"), private=True)
    return f"It shows patients' photographs, so it is saved separately, in pictures/{name}.png."


def _build_job_table(name: str, results: StudyResults) -> Table:
    rows = [
        {
            "Job": job.out.name.replace(",", " "),
            "Network": format_network_name(job),
            "State": "failed" if job.out.name in results.failures else "finished",
        }
        for run in results.plans
        for job in results.config.runs[run].jobs
    ]
    note = f"Each is a run of fundus train with scale={results.config.scale}, and has a report of its own in jobs/."
    return Table(name, "The runs behind this page", rows, note)
