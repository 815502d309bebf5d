"""What a file or a pasted text says of an environment.

`environment` decides what kind of text it is, and joins what it says into one environment.

    locks, poetry   the lock files of uv, pip, Smokehouse and Poetry
    pyproject       a project's own dependencies
    dockerfile      the commands that build a Dockerfile's last stage
    shell           commands that install packages, or start a server
    conda           conda's lists
    reports         the output of collect_env and its like
    lines, entries  one line of a list, with the files that it includes; and one package in it
"""

MAX_BYTES = 16 * 2**20  # of a lock; other text may have less
