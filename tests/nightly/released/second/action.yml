name: Install Smokehouse
description: Puts the smokehouse command on PATH, in an environment that ends with the job.

inputs:
  source:
    description: A git URL or a wheel, in place of the wheel that lies beside this file.
    required: false

runs:
  using: composite
  steps:
    # Unlike setup-python, uv has a Python for any Linux, and takes the runner's own if it fits.
    - uses: astral-sh/setup-uv@37802adc94f370d6bfd71619e3f0bf239e1f3b78 # v7.6.0
      with:
        version: "0.13.15"
        enable-cache: false
    - shell: bash
      env:
        SOURCE: ${{ inputs.source }}
      run: | # zizmor: ignore[github-env] The folder is the runner's own.
        [ ! -d src/smokehouse ] || SOURCE=.
        case $SOURCE in
          "") SOURCE=$(echo "$GITHUB_ACTION_PATH"/smokehouse-*.whl) ;;
          git+* | *.whl | *.tar.gz) ;;
          *://*) SOURCE=git+$SOURCE ;;
        esac
        uv venv --quiet --no-project --python '>=3.11' "$RUNNER_TEMP/smokehouse"
        uv pip install --quiet --python "$RUNNER_TEMP/smokehouse" "$SOURCE"
        echo "$RUNNER_TEMP/smokehouse/bin" >>"$GITHUB_PATH"
