name: Install Smokehouse
description: Puts the smokehouse command on PATH, in an environment that ends with the job.

inputs:
  source:
    description: The git URL or the wheel that Smokehouse is installed from. Its own repository needs none.
    required: false

runs:
  using: composite
  steps:
    - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
      with:
        python-version: "3.13"
    - shell: bash
      env:
        SOURCE: ${{ inputs.source }}
      run: | # zizmor: ignore[github-env] The folder is the runner's own.
        [ ! -d src/smokehouse ] || SOURCE=.
        python -m venv "$RUNNER_TEMP/smokehouse"
        "$RUNNER_TEMP/smokehouse/bin/pip" install --quiet "${SOURCE:?Set the repository variable SMOKEHOUSE_SOURCE.}"
        echo "$RUNNER_TEMP/smokehouse/bin" >>"$GITHUB_PATH"
