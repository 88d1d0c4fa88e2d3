"""The options that several commands share. Each has the name of the Python argument that it fills."""

from collections.abc import Callable
from typing import Any

import click


def _parse_key_values(_: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings into a dict. A row filter collects a list of values for each key."""
    pairs: dict[str, Any] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals):
            raise click.BadParameter(f"{item!r} is not of the form {option.metavar}")
        if option.name in ("keep", "exclude", "drop"):  # A row matches if it has any of the values.
            pairs.setdefault(key, []).append(value)
        elif pairs.setdefault(key, value) != value:
            raise click.BadParameter(f"{key} is given twice, as {pairs[key]} and as {value}")
    return pairs


def _build_key_value_option(flag: str, name: str, metavar: str, help: str) -> Any:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=_parse_key_values, help=help)


class IntegerListCommand(click.Command):
    """Reads `--subjects 20 50` and `--subjects 20,50` as `--subjects 20 --subjects 50`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        list_flags = {
            flag
            for parameter in self.params
            if parameter.multiple and parameter.type is click.INT
            for flag in parameter.opts
        }
        expanded: list[str] = []
        flag = None
        for token in args:
            if flag and token.replace(",", "").isdigit():
                flagged_numbers = [part for number in token.split(",") if number for part in (flag, number)]
                expanded += flagged_numbers[1:] if expanded[-1] == flag else flagged_numbers
            else:
                expanded.append(token)
                flag = token if token in list_flags else None
        return super().parse_args(ctx, expanded)


def combine_options(*options: Any) -> Callable[[Any], Any]:
    """Return one decorator that applies the click decorators in `options`, in the order listed."""

    def apply_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def build_out_option(metavar: str, help: str, required: bool = True) -> Any:
    return click.option("--out", metavar=metavar, required=required, help=help)


task = click.option("--task", metavar="NAME", help="The task, if it cannot be detected from the input.")
models = click.option("--models", metavar="PATTERN", multiple=True, help="A family, a full name or a glob. Repeatable.")
settings = _build_key_value_option(
    "--set", "settings", "KEY=VALUE", "A setting; `trialwise list --settings` shows them. Repeatable."
)
plugins = click.option(
    "--plugin", "plugins", metavar="FILE.py", multiple=True, help="A Python file that defines models. Repeatable."
)
seed = click.option("--seed", type=int, default=0, show_default=True, help="Determines every random number.")
jobs = click.option("--jobs", type=int, help="The number of CPU cores to use.  [default: all]")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")

data_options = combine_options(
    click.argument("data", nargs=-1, required=True),
    task,
    _build_key_value_option(
        "--column", "columns", "OURS=THEIRS", "Map a trialwise column name to the file's column name. Repeatable."
    ),
    _build_key_value_option("--keep", "keep", "COLUMN=VALUE", "Use only the rows with this value. Repeatable."),
    _build_key_value_option(
        "--exclude", "exclude", "COLUMN=VALUE", "Learn from these rows, but do not score them. Repeatable."
    ),
    _build_key_value_option("--drop", "drop", "COLUMN=VALUE", "Remove the rows with this value. Repeatable."),
)
run_options = combine_options(settings, plugins, seed, jobs)
post_fit_options = combine_options(
    settings,
    plugins,
    click.option("--seed", type=int, help="Determines every random number.  [default: the fit's]"),
    jobs,
)
within = click.option(
    "--within",
    metavar="COLUMN",
    multiple=True,
    help="Separate parameters for each level of this column within a subject. Repeatable: the factors cross.",
)
design_options = combine_options(
    click.option(
        "--formula",
        metavar="TEXT",
        multiple=True,
        help="A regression formula, such as 'w + beta1 ~ group * drug'. Repeatable.",
    ),
    within,
)
subject_options = combine_options(
    click.option("--subjects-table", metavar="FILE", help="A row per subject, with columns such as group or age."),
    click.option(
        "--group",
        metavar="COLUMN",
        help="The group column of --subjects-table.  [default: group, or its only category]",
    ),
)
