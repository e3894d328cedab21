import typer

app = typer.Typer(help="Measure speed.", no_args_is_help=True, rich_markup_mode=None)
