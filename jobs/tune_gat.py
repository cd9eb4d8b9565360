"""`gpan tune gat` as a Ray job: ray job submit -- python jobs/tune_gat.py --data amazon-toys"""

import sys

from gpan.cli import main

if __name__ == "__main__":
    main(["tune", "gat", *sys.argv[1:]])
