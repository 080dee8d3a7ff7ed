"""Commands that gather readings at a device, and keep a model current."""

import click

COMMANDS: list[click.Command] = []
