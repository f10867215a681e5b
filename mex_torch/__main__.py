import sys

from mex_torch.cli import main

sys.exit(main())
