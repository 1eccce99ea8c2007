"""The `fundus` script."""

import argparse
import sys
from pathlib import Path

from fundus import __version__
from fundus.cli.commands import COMMANDS, CONF, choices, run, studies
from fundus.core.errors import handle_user_errors


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    command = _parser().parse_args(argv[:1] or ["--help"]).command
    parser = _command_parser(command)
    options = parser.parse_intermixed_args(argv[1:])
    with handle_user_errors():
        if options.help:
            print(parser.format_help(), _settings(command, options), sep="\n")
            return
        from fundus.cli.compose import compose_jobs

        configs = compose_jobs(command, options.overrides, options.multirun, options.config_dir)
        if options.multirun or (command == "train" and configs[0].launcher.kind != "local"):
            from fundus.workflows.sweep import sweep

            sweep(configs)
        else:
            run(command, configs[0])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fundus",
        description="Classify retinal photographs. Research software, not a medical device.",
        epilog="Each command takes key=value overrides, and has its own --help.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _command_parser(command: str) -> argparse.ArgumentParser:
    summary, example = COMMANDS[command]
    parser = argparse.ArgumentParser(
        prog=f"fundus {command}",
        description=f"{summary}\n\n  fundus {command} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="Hydra overrides")
    parser.add_argument("-h", "--help", action="store_true", help="show this, and the settings as overridden")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder of your own config groups")
    parser.set_defaults(multirun=False)
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep: a job for each of key=a,b")
    return parser


def _settings(command: str, options: argparse.Namespace) -> str:
    import yaml

    from fundus.cli.overrides import expand
    from fundus.cli.study import own_overrides
    from fundus.cli.values import compose_values

    overrides = expand(options.overrides, options.multirun)[0]
    values = compose_values(
        command, own_overrides(overrides) if command == "reproduce" else overrides, options.config_dir
    )
    groups = [key for key in [*values, *["experiment"] * (command == "train")] if (CONF / key).is_dir()]
    listed = "".join(f"  {group}= {', '.join(choices(group))}\n" for group in groups)
    listed += f"  study= {', '.join(studies())}\n" * (command == "reproduce")
    settings = yaml.safe_dump(values, sort_keys=False, allow_unicode=True).replace("\n", "\n  ")
    return f"groups:\n{listed}\n" * bool(groups) + f"settings:\n  {settings.rstrip()}"
