"""What a file or a pasted text says of an environment.

`locks` reads the lock files of uv, pip and Smokehouse. In any other text, `reports` reads the
output of collect_env and its like, `conda` reads conda's lists, `lines` reads one line of a list,
and `environment` decides what is meant and joins it all into one environment.
"""

MAX_BYTES = 16 * 2**20  # of a lock; other text may have less
