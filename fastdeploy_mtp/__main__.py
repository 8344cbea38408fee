import sys

from fastdeploy_mtp.entrypoints.cli import main

sys.exit(main())
