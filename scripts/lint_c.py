"""Compile the virtual GPU with warnings as errors, as each major version of the CUDA runtime."""

import subprocess
import tempfile
from pathlib import Path

from smokehouse.virtual_gpu.build import SOURCE
from smokehouse.virtual_gpu.cards import describe
from smokehouse.virtual_gpu.description import header_for

# A function takes the arguments of NVIDIA's, whether or not it has a use for them.
FLAGS = ["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "description.h").write_text(header_for(describe("h100", "580")))
    Path(folder, "replaced.h").write_text("#define REPLACED_LIBRARIES\n")
    for version, files in ((13000, "**/*.c"), (12080, "libraries/*.c"), (11080, "libraries/*.c")):
        library = [f"-DLIBRARY_VERSION={version}", '-DLIBRARY_PATH=""']
        command = ["gcc", "-c", *FLAGS, *library, f"-I{SOURCE}", "-I.", *SOURCE.glob(files)]
        subprocess.run(command, cwd=folder, check=True)
