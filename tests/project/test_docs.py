"""The README and the docs are true: their examples run, and their links resolve."""

import importlib.util
import json
import re
import runpy
import shlex

import click
import jsonschema
import numpy as np
import polars as pl
import pytest
import yaml
from click.testing import CliRunner

from stream.cli.commands import sensorcast
from stream.config import Config
from stream.config.loader import parse_assignment
from stream.outputs.message_types import SCHEMA_DIRECTORY
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELL_LANGUAGES = ("sh", "bash", "shell", "console")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, *languages):
    return [
        text for language, text in CODE_FENCE.findall(page.read_text()) if language in languages
    ]


def find_commands(page):
    lines = "".join(find_code_blocks(page, *SHELL_LANGUAGES)).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def parametrize_pages(predicate):
    pages = [page for page in PAGES if predicate(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def find_invocations(page):
    """Each `sensorcast` command's arguments, and the file that its output is sent to."""
    for words in find_commands(page):
        if words[0] == "sensorcast":
            end = next(
                (index for index, word in enumerate(words) if word in (">", "|", "&")), len(words)
            )
            yield words[1:end], words[end + 1] if words[end : end + 1] == [">"] else None


def needs_no_service(arguments):
    return arguments[0] in ("backtest", "fit", "init") and "--brokers" not in arguments


def find_configs(page):
    documents = [
        each for text in find_code_blocks(page, "yaml") for each in yaml.safe_load_all(text)
    ]
    return [each for each in documents if set(each) & set(Config.model_fields)]


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def example_directory(page, tmp_path, monkeypatch):
    """A directory in which every data file and config that the page names exists."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SENSORCAST_MODEL__COMPILE", "false")
    monkeypatch.setenv("SENSORCAST_LEARNING__EFFORT", "0.01")
    row, noise = np.arange(2500), np.random.default_rng(0).normal(size=(2, 2500))
    columns = {
        "time": np.datetime64("2026-01-01", "ms") + 60_000 * row,
        "device": "pump-1",
        "temp": 70 + np.sin(row / 10) + 0.1 * noise[0] + 5 * (row >= 2450),
        "rpm": 1500 + 10 * noise[1],
    }
    examples = "".join(find_code_blocks(page, "python", *SHELL_LANGUAGES))
    for label in re.findall(r"label[ =]\"?(\w+)", examples):
        columns[label] = (row >= 2450).astype(int)
    for name, kind in re.findall(r"(?<![/\w.-])([\w-]+\.(csv|parquet|yaml))\b", examples):
        if kind == "yaml":
            (tmp_path / name).write_text("{step: 1m, channels: [temp, rpm]}")
        else:
            getattr(pl.DataFrame(columns), f"write_{kind}")(name)
    return tmp_path


def test_generated_files_are_current():
    for path, content in runpy.run_path(ROOT / "docs/generate.py")["generate_files"]().items():
        assert path.read_text() == content.decode(), "run `make generate`"


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in find_anchors(target), link


@parametrize_pages(find_configs)
def test_configs_are_valid(page):
    for settings in find_configs(page):
        assert Config.from_settings(settings).get_explicit_settings().keys() == settings.keys()


def test_example_messages_match_their_schemas():
    examples = find_code_blocks(ROOT / "docs/outputs.md", "json")
    topics = "scores", "forecasts", "alerts", "dead-letter"
    for topic, example in zip(topics, examples, strict=True):
        jsonschema.validate(
            json.loads(example), json.loads((SCHEMA_DIRECTORY / f"{topic}.json").read_text())
        )


@parametrize_pages(find_commands)
def test_commands_and_their_options_exist(page):
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in find_commands(page):
        if words[0] == "make":
            assert words[1] in targets
        if words[:2] == ["python", "-m"]:
            assert importlib.util.find_spec(words[2]), words
    for arguments, _ in find_invocations(page):
        command = sensorcast
        while isinstance(command, click.Group) and not arguments[0].startswith("-"):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        options, extra, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert not extra
        for text in options.get("assignments", ()):
            assert set(parse_assignment(text)) <= set(Config.model_fields)


@parametrize_pages(
    lambda page: any(needs_no_service(arguments) for arguments, _ in find_invocations(page))
)
def test_commands_on_files_run(page, example_directory):
    for arguments, output in find_invocations(page):
        if needs_no_service(arguments):
            result = CliRunner().invoke(sensorcast, arguments, catch_exceptions=False)
            assert result.exit_code == 0, (arguments, result.output)
            if output:
                (example_directory / output).write_text(result.stdout)


@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_python_examples_run(page, example_directory):
    names = {}
    for example in find_code_blocks(page, "python"):
        exec(compile(example, page.name, "exec"), names)
