"""`dsv report`: one HTML page on a run, or on several side by side."""

import logging
from pathlib import Path

from dsv_train.configs.schema import Config
from dsv_train.reporting.files import Output
from dsv_train.reporting.page import render
from dsv_train.reporting.runs import read_runs
from dsv_train.reporting.template import MARKS

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    asked = config.report
    folders = [Path(folder).expanduser() for folder in asked.runs or [config.run.dir]]
    runs = read_runs(folders, "report.runs" if asked.runs else "run.dir")
    name = "report.html" if len(runs) == 1 else "comparison.html"
    output = Output("report.output", Path(asked.output or folders[0] / name).expanduser(), MARKS)
    output.check()
    output.write(render(runs, asked))
    logger.info("The report is %s.", output.path)
