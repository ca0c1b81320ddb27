"""`raytrainer completion`: the script that makes a shell complete commands, flags and their values."""

import argparse

import argcomplete

from raytrainer.cli.arguments import Parser


def completion_arguments(parser: Parser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.epilog = (
        'Put eval "$(raytrainer completion bash)" in ~/.bashrc, the same for zsh in ~/.zshrc, '
        "or raytrainer completion fish | source in ~/.config/fish/config.fish."
    )


def run_completion(args: argparse.Namespace) -> None:
    print(argcomplete.shellcode(["raytrainer"], shell=args.shell))
