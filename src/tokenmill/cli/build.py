"""The commands that write a dataset. Their flags are made from `tokenmill.options`."""

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from tokenmill import options
from tokenmill.values import flag
from tokenmill.wording import either_of

_OUT = typer.Option(
    "-o", "--out", "--output-dir", "--output", metavar="OUT", help="The dataset's folder, or an s3:// URL."
)
_TOKENIZER_HELP = "A Hub id, a folder, a tokenizer.json, or a bundled name: qwen3, gemma4, cl100k_base…"
_INPUTS_HELP = "Files, folders, globs, URLs, or - for standard input. NAME= names the split."

JsonFlag = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON.", metavar="", rich_help_panel="Running")
]


def _parameter(name: str, default: Any, declared: options.Option) -> inspect.Parameter:
    kind: Any = list[str] | None if declared.repeats else str | None
    if isinstance(default, bool) or name.endswith("seed"):
        kind = type(default)
    described = typer.Option(
        *map(flag, filter(None, [name, declared.alias])),
        help=declared.help.replace("{choices}", either_of(list(declared.choices))),
        metavar=declared.metavar or "",
        rich_help_panel=declared.panel,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, described]
    )


def _with_flags(
    groups: Iterable[type[options.Options]],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Put a flag for each option in the place of a command's `**keywords`."""

    def extend(command: Any) -> Any:
        declared = [item for group in groups for item in group.declared().items()]
        declared.sort(key=lambda item: options.PANELS.index(item[1][1].panel))
        *own, as_json, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(_parameter(name, *details) for name, details in declared), as_json]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return extend


@_with_flags(options.BUILD)
def build(
    tokenizer: Annotated[str, typer.Option(help=_TOKENIZER_HELP, metavar="NAME")],
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[NAME=]INPUT...", help=_INPUTS_HELP)] = None,
    out: Annotated[str | None, _OUT] = None,
    *,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Tokenize text or conversations into a dataset.

    If it is interrupted, run the same command again and it resumes.
    """
    from tokenmill.pipeline.build import build
    from tokenmill.sources.arguments import CommandLine

    _run(build, inputs and CommandLine(inputs), out, as_json, tokenizer=tokenizer, **keywords)


@_with_flags(options.CONVERT)
def convert(
    datasets: Annotated[
        list[str],
        typer.Argument(metavar="DATASET...", help="Datasets, tokenmill's or others'. Several are merged."),
    ],
    out: Annotated[str | None, _OUT] = None,
    *,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Rewrite a dataset in another format or layout, without tokenizing again."""
    from tokenmill.pipeline.convert import convert

    _run(convert, datasets, out, as_json, **keywords)


def _run(function: Callable[..., Any], inputs: Any, out: str | None, as_json: bool, **keywords: Any) -> None:
    from tokenmill.cli import summary
    from tokenmill.cli.progress import showing_progress

    with showing_progress():
        result = function(inputs, out, **keywords)
    if as_json:
        print(json.dumps(dict(result), indent=1))
    elif keywords.get("dry_run"):
        summary.print_dry_run(result)
    else:
        summary.print_summary(result, out or "")
