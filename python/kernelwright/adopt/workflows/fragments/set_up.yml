- uses: @checkout@
  with:
    fetch-depth: 0
    submodules: recursive
    persist-credentials: false
- uses: @setup_python@
  with:
    python-version: @python@
- name: Install kernelwright
  run: |
    # A runner that persists keeps its Python's packages, but empties this folder.
    python -m venv --clear "$RUNNER_TEMP/venv"
    "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
    echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
