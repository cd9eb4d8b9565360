"""`gpan retrain` as a Ray job: ray job submit -- python jobs/retrain.py NAME --data DATA"""

import sys

from gpan.cli import main

if __name__ == "__main__":
    main(["retrain", *sys.argv[1:]])
