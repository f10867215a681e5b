"""Train an agent: `python train.py --agent mex-mf --env CartPole-v1`. See `--help`."""

import sys

from mex_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
