import typer

import estrata

OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def serve(context: typer.Context) -> None:
    """Serve SavedModels locally, as TF Serving does."""
    from serving.server.main import serve

    serve(context.args, estrata.__version__)
