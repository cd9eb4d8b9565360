"""`gpan study` as a Ray job: ray job submit -- python jobs/study.py baselines --data diginetica"""

import sys

from gpan.cli import main

if __name__ == "__main__":
    main(["study", *sys.argv[1:]])
