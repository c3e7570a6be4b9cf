"""Run a command on GPUs that launch nothing.

The word MODEL in the command stands for a small GLM and the flags that serve it. Both are kept in FOLDER.
"""

import argparse
import os
from pathlib import Path

from kiln_vllm.hollow_gpu import environment, model


def main() -> None:
    parser = argparse.ArgumentParser(prog="kiln-hollow-gpu", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("ranks", type=int, choices=(1, 2, 4, 8), metavar="RANKS")
    parser.add_argument("program", metavar="COMMAND")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    args = parser.parse_args()
    try:
        command = [args.program]
        for word in args.words:
            command += model(args.folder, args.ranks) if word == "MODEL" else [word]
        os.execvpe(args.program, command, {**os.environ, **environment(args.folder, args.ranks)})
    except OSError as error:
        parser.exit(1, f"kiln-hollow-gpu: {error}\n")


if __name__ == "__main__":
    main()
