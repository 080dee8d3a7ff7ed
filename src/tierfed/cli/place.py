"""Commands for task placement."""

import click

COMMANDS: list[click.Command] = []
