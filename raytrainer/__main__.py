import sys

from raytrainer.cli import main

sys.exit(main())
