"""What the hub's library would take from its cache, in silence, when the hub does not answer."""

import subprocess
import sys

STEPS = """
import sys, time
from smokehouse import models
from smokehouse.errors import Unavailable
time.sleep = lambda _: None
for step in sys.stdin:
    try:
        print(eval(step), flush=True)
    except Unavailable:
        print("unavailable", flush=True)
"""


def test_a_limit_of_rate_gives_neither_an_old_commit_nor_half_a_model(hub):
    hub.models["org/model"] = {"config.json": b"{}", "tokenizer.json": b"{}"}
    files = (
        f"sorted(p.name for p in models.download_description('org/model', '{'a' * 40}').iterdir())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STEPS], **pipes) as child:

        def ask(step):
            print(step, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        assert ask("models.revision_of('org/model')") == "a" * 40
        hub.is_limiting = True
        assert [ask("models.revision_of('org/model')"), ask(files)] == ["unavailable"] * 2
        hub.is_limiting = False
        whole = ask(files)
        hub.is_limiting = True  # A commit that is whole in the cache needs no hub.
        assert ask(files) == whole == "['config.json', 'tokenizer.json']"
