"""`fastdeploy-mtp serve`, under the module name that FastDeploy's and vLLM's commands use."""

import sys

from fastdeploy_mtp.entrypoints.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
