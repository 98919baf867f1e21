"""`midge completion`: the Tab key."""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell.

    \b
    Examples, for the shell's start-up file:
      eval "$(midge completion bash)"
      eval "$(midge completion zsh)"
      midge completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "midge", "_MIDGE_COMPLETE", f"{shell}_source")
