"""The command-line interface. Each command imports the Python API lazily and calls one function of it."""

import sys
from pathlib import Path
from typing import Any

import click

import trialwise
from trialwise.cli import options
from trialwise.cli.display import print_analysis_paths, print_results, print_table, print_tables, raise_if_failed
from trialwise.util.errors import InputError, short_list
from trialwise.util.gc_tuning import reduce_gc


class _CommandGroup(click.Group):
    """Reports errors without a traceback: exit status 2 for `InputError`, 1 for `OSError` and 130 for an interrupt."""

    def main(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """Run the command with click's glob expansion on Windows disabled, because the loader expands globs."""
        return super().main(*arguments, windows_expand_args=False, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(
                f"{error}. Finished work is saved; fix the error and rerun the command."
            ) from None
        except KeyboardInterrupt:
            click.echo("Interrupted. Finished work is saved, and the same command resumes it.", err=True)
            sys.exit(130)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="trialwise")
def main() -> None:
    """Fit and compare trial-by-trial models of behaviour."""
    reduce_gc()


@main.command()
@click.option("--out", metavar="DIR", default="trialwise-demo", show_default=True, help="The output directory.")
@options.seed
@options.jobs
def demo(**arguments: Any) -> None:
    """Simulate a small study of each task, fit it, print the ranking and write a report."""
    for model, results in trialwise.demo(**arguments).items():
        click.echo(f"\nSimulated from {model}:")
        print_results(results)
        click.echo(f"The report is {Path(arguments['out'], results.manifest.task, 'report.html')}")


@main.command()
@options.data_options
@options.build_out_option("DIR", "The result directory. The same command resumes it, or adds models to it.")
@options.models
@click.option("--fitter", metavar="NAME", help="The fitter.  [default: the task's default fitter]")
@options.subject_options
@options.design_options
@options.run_options
@options.scheduler
def fit(**arguments: Any) -> None:
    """Fit models to DATA (files, directories or globs) and rank them."""
    print_results(trialwise.fit(**arguments))


@main.command()
@options.data_options
@options.build_out_option("DIR", "The output directory for the tables and the report.")
@options.subject_options
@options.run_options
def describe(**arguments: Any) -> None:
    """Write the analyses of DATA that need no model, and a report."""
    print_analysis_paths(trialwise.describe(**arguments), arguments["out"])
    click.echo(f"The report is {Path(arguments['out'], 'report.html')}")


@main.command()
@options.data_options
@click.option(
    "--params", metavar="FILE|DIR", required=True, help="A table with a column per parameter, or a result directory."
)
@click.option("--model", metavar="NAME", help="The model, unless the parameter file names it.")
@options.build_out_option("FILE.csv", "The output file, with a row per model and trial.")
@options.within
@options.post_fit_options
def score(**arguments: Any) -> None:
    """Compute the log likelihood of each trial of DATA under the parameters in --params."""
    scores = trialwise.score(**arguments)
    by_model = scores.groupby("model", sort=False)["log_likelihood"]
    totals = by_model.agg(lambda values: values.sum(skipna=False))
    print_table(totals.reset_index())


@main.command()
@click.option("--model", metavar="NAME", required=True, help="The model's full name.")
@click.option(
    "--params", metavar="FILE|DIR", help="A parameter table or result directory.  [default: drawn from the prior]"
)
@click.option("--subjects", type=int, help="The number of subjects; required unless --params lists them.")
@click.option("--trials", type=int, help="The number of trials per subject.")
@options.build_out_option("FILE.csv", "The output file for the simulated trials.")
@options.task
@options.run_options
def simulate(**arguments: Any) -> None:
    """Simulate subjects from a model."""
    trials = trialwise.simulate(**arguments)
    click.echo(f"Wrote {len(trials)} trials to {arguments['out']}")


@main.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--by",
    metavar="NAME",
    default="marginal",
    show_default=True,
    help="The comparator: marginal, ibic, bms or held-out.",
)
@click.option("--families", is_flag=True, help="Compare model families instead of variants.")
@options.models
@click.option(
    "--table", metavar="NAME", default="ranking", help="The table to print; marginal and ibic also have `parameters`."
)
@options.build_out_option("FILE.csv", "The output file for the complete table.", required=False)
@options.run_options
@options.scheduler
def compare(plugins: tuple[str, ...], jobs: int | None, scheduler: str | None, **arguments: Any) -> None:
    """Compare the fits in result directories of the same observations."""
    from trialwise.commands.compare import compute_comparison
    from trialwise.discovery.registry import Registry
    from trialwise.parallel.executor import JobExecutor

    tables = compute_comparison(Registry(plugins), executor=JobExecutor(jobs, scheduler), **arguments)
    print_table(tables.pop(arguments["table"]))
    if arguments["table"] == "ranking" and not arguments["families"]:
        print_tables({name: table for name, table in tables.items() if len(table) > 1}, max_rows=50)


@main.command()
@click.argument("folders", metavar="DIR DIR...", nargs=-1, required=True)
@options.models
@options.build_out_option("DIR", "The output directory for the table and the report.")
@options.plugins
@options.seed
@options.jobs
def correlate(folders: tuple[str, ...], **arguments: Any) -> None:
    """Correlate the parameters of the same subjects across the tasks of several result directories."""
    table = trialwise.correlate(*folders, **arguments)
    print_table(table, 100)
    click.echo(f"The report is {Path(arguments['out'], 'report.html')}")
    raise_if_failed(["the joint fit"] * ("problems" in table))


@main.command()
@click.argument("study", metavar="DIR")
@click.option("--only", metavar="NAME", multiple=True, help="Run only this analysis. Repeatable.")
@options.models
@options.subject_options
@options.post_fit_options
@options.scheduler
def analyse(**arguments: Any) -> None:
    """Run the task's analyses on a result directory, for the best model of each family."""
    print_analysis_paths(trialwise.analyse(**arguments), arguments["study"])


@main.command()
@click.argument("study", metavar="DIR")
@options.models
@click.option("--params", metavar="FILE.csv", help="Simulate from these parameters, not the fitted ones.")
@click.option(
    "--repeats", type=int, help="Studies to simulate from each model.  [default: 5, or 1 for individual fits]"
)
@options.build_out_option("DIR", "The output directory. The same command resumes it.")
@options.run_options
@options.scheduler
def recover(**arguments: Any) -> None:
    """Simulate a study from its fits and refit it, to measure parameter and model recovery."""
    tables = trialwise.recover(**arguments)
    print_tables({name: tables[name] for name in ("recovery", "confusion")}, max_rows=100)
    raise_if_failed(tables.failed)


@main.command()
@click.argument("study", metavar="DIR")
@options.models
@options.post_fit_options
@options.scheduler
def sample(**arguments: Any) -> None:
    """Draw the full posterior of the best model in a result directory, by MCMC."""
    table = trialwise.sample(**arguments)
    for model, rows in table.groupby("model", sort=False):
        rows = rows.loc[:, "parameter":"converged"].assign(rhat=rows["rhat"].map("{:.3f}".format))
        nonempty_columns = rows.ne("").any()
        print_tables({f"posterior of {model}, on the unconstrained scale": rows.loc[:, nonempty_columns]}, max_rows=100)
    raise_if_failed([f"the chains of {model}" for model in table.query("not converged")["model"].unique()])


@main.command(cls=options.IntegerListCommand)
@click.argument("study", metavar="[DIR]", required=False)
@click.option(
    "--effect",
    metavar="PARAMETER:TERM=SIZE",
    multiple=True,
    required=True,
    help="An effect to simulate, such as w:group=0.5.",
)
@click.option(
    "--subjects", metavar="N...", type=int, multiple=True, required=True, help="The sample sizes to simulate."
)
@click.option(
    "--trials", metavar="N...", type=int, multiple=True, help="The trial counts to simulate.  [default: as in DIR]"
)
@click.option("--repeats", type=int, default=100, show_default=True, help="Simulated studies of each size.")
@click.option("--model", metavar="NAME", help="The model to simulate.  [default: the best in DIR]")
@click.option(
    "--params",
    metavar="FILE.csv",
    help="The group distribution: columns parameter, mean and sd, on the unconstrained scale.",
)
@options.design_options
@options.build_out_option("DIR", "The output directory for the table and the curve. The same command resumes it.")
@options.run_options
@options.scheduler
def power(**arguments: Any) -> None:
    """Estimate the power to detect an effect, for each number of subjects and trials."""
    table = trialwise.power(**arguments)
    print_table(table, 100)
    click.echo(f"The curve is {Path(arguments['out'], 'power.svg')}")
    raise_if_failed([f"fits of {size} subjects" for size in table.query("n_failed > 0")["subjects"].unique()])


@main.command()
@click.argument("study", metavar="DIR")
@options.build_out_option("FILE.html", "The output file.  [default: DIR/report.html]", required=False)
@click.option("--figures", type=click.Choice(["svg", "pdf"]), help="Also save each figure, for a paper.")
@click.option("--tables", type=click.Choice(["latex", "markdown"]), help="Also save each table, for a paper.")
@options.plugins
@options.jobs
def report(**arguments: Any) -> None:
    """Write a self-contained HTML report of a result directory."""
    click.echo(f"The report is {trialwise.report(**arguments)}")


@main.command()
@click.argument("study", metavar="STUDY.toml")
@options.build_out_option("DIR", "Overrides the file's `out`.", required=False)
@options.plugins
@click.option("--seed", type=int, help="Overrides the file's `seed`.")
@options.jobs
@options.scheduler
def run(**arguments: Any) -> None:
    """Run the fits, analyses, comparisons and reports of a study file. The same command resumes it."""
    study_results = trialwise.run(**arguments)
    for name, results in study_results.fits.items():
        click.echo(f"\n{name}: {results}")
    print_tables(study_results.comparisons, max_rows=10)
    print_tables(study_results.correlations, max_rows=40)
    click.echo(f"\nThe report is {study_results.report}")
    raise_if_failed(study_results.failed)


@main.command("list")
@options.models
@click.option("--settings", "show_settings", is_flag=True, help="Show every setting and its default.")
@options.task
@options.plugins
def list_components(show_settings: bool, **arguments: Any) -> None:
    """List the available tasks, models, fitters, comparators and analyses."""
    tables = trialwise.catalogue(**arguments)
    if show_settings or arguments["models"]:
        print_table(tables["settings" if show_settings else "models"], sys.maxsize)
        return
    families = tables["models"].groupby(["task", "family", "plugin"], sort=False)["model"]
    tables["models"] = families.agg(variants="size", largest_variant="last").reset_index()
    print_tables({title: table for title, table in tables.items() if title != "settings" and len(table)}, sys.maxsize)
    click.echo("\n`trialwise list --models PATTERN` names the variants, and `trialwise list --settings` the settings.")


@main.command("new-plugin")
@click.argument("name")
def new_plugin(name: str) -> None:
    """Write an installable package, with a working model and a test, into the directory NAME."""
    click.echo(f"Wrote {trialwise.new_plugin(name)}. Edit the model under src/, then run: trialwise check {name}")


@main.command()
@click.argument("plugin")
@options.settings
@options.plugins
def check(**arguments: Any) -> None:
    """Run the conformance checks on PLUGIN: a file, a project directory or an installed plugin."""
    table = trialwise.check(**arguments)
    for (kind, name, task), rows in table.groupby(["kind", "name", "task"], sort=False):
        description = f"{kind} of {task}" if task and kind != "task" else kind
        click.echo(f"{name} ({description}): {rows['passed'].sum()} of {len(rows)} checks passed")
        for problem, names in rows[~rows["passed"]].groupby("problem", sort=False)["check"]:
            click.echo(f"  FAILED {short_list(names, 2)}: {problem}")
    sys.exit(0 if table["passed"].all() else 1)
