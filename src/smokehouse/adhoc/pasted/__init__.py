"""What pasted text says of an environment.

`reports` reads the output of collect_env and its like, `lines` reads one line of a list, and
`environment` decides what in the text is meant, and joins it into one environment.
"""
