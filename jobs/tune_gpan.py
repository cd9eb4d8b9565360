"""`gpan tune gpan` as a Ray job: ray job submit -- python jobs/tune_gpan.py --data diginetica"""

import sys

from gpan.cli import main

if __name__ == "__main__":
    main(["tune", "gpan", *sys.argv[1:]])
