import contextlib
import dataclasses
import re
from typing import Annotated

from typer import Argument, Option

from estrata.errors import DataError, JobError
from trainer.commands import options
from trainer.commands.terminal import say, warn


def sample(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="DATA [-- BEAM_OPTIONS]",
            help="TFRecords, CSV or Parquet: files, globs or folders. Options for Beam follow --.",
        ),
    ],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The sample's folder.")],
    size: Annotated[
        int, Option(min=10, metavar="N", help="The number of records to draw.")
    ] = 10_000,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Stratify by this column; repeat it for several."),
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN[=OUTPUT]",
            help="Stratify by how hard this column is to predict; repeat it for several.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="SAVED_MODEL", help="Stratify by this earlier export's loss on the labels."),
    ] = None,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Draw this column's groups whole.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=10**9, metavar="N", help="The random seed.")] = 0,
    signature: options.Signature = None,
    task: options.Task = None,
    label_map: options.LabelMap = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    missing: options.Missing = None,
) -> None:
    """Draw an evaluation sample for your own Estimator."""
    from estrata.data.files.discovery import find_files
    from estrata.data.options import ReadOptions
    from estrata.sampling.draw import draw_sample
    from estrata.sampling.stored import StoredSample
    from estrata.sampling.survey import SampleOptions

    first_option = next((n for n, each in enumerate(arguments) if each.startswith("--")), None)
    data = arguments[:first_option]
    if not data:
        raise JobError("Name the files to sample, before --.")
    for name in () if model else options.given(signature=signature, task=task, label_map=label_map):
        raise JobError(f"--{name.replace('_', '-')} applies to --model only.")
    fields = options.read_options(columns, None, None, encoding)
    fields |= options.given(missing=tuple(missing or ()))
    request = SampleOptions(size, by or (), label or (), seed, ReadOptions(**fields), group)
    try:
        with contextlib.ExitStack() as stack:
            if model:
                from estrata.model_analysis.analysis import AnalysisOptions
                from estrata.model_analysis.losses import model_losses
                from trainer.prediction.predict import find_export

                wanted = AnalysisOptions(
                    label or (),
                    signature=signature,
                    task=task,
                    label_map=options.label_map(label_map),
                    read_options=fields,
                )
                losses = model_losses(find_export(model), find_files(data), wanted, warn)
                request = dataclasses.replace(request, model=stack.enter_context(losses))
            draw_sample(data, output, request, arguments[len(data) :], say)
    except DataError as error:  # The readers name job-file settings; here those are flags.
        raise DataError(
            re.sub(r"\bdata\.(columns|encoding|missing)\b:?", r"--\1", str(error))
        ) from None
    sample = StoredSample(output)
    strata = f"{len(sample.strata)} strata" if sample.strata[1:] else "one stratum"
    groups = f"{sum(each.draws for each in sample.strata):,} groups and " if sample.group else ""
    say(f"Drew {sample.size:,} of {sample.rows:,} records, in {groups}{strata}.")
    say(f"Evaluate on estrata.Sample({output!r}).input_fn(read), where read takes file names.")
