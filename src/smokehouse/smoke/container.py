"""Run the probes in the image itself."""

from smokehouse.image.contents import CACHE
from smokehouse.oci.engine import Engine
from smokehouse.smoke.import_rung import ARGUMENTS, Plan, longest_run, probe_files

_FOLDER = "/smokehouse-probes"


def run_in_container(engine: Engine, image_id: str, plan: Plan) -> list[bytes]:
    files = probe_files(plan) | {"scratch/": b""}
    command = ["python3", *ARGUMENTS, f"{_FOLDER}/scratch"]
    return list(engine.run(image_id, command, (_FOLDER, CACHE), files, longest_run(plan)))
