# @signature@ It builds the oldest and the newest cell, and tests their wheels.
name: wheels

on:
  pull_request:
  push: # fills the compile cache, which pull requests can read
    branches: [main, master]

permissions: {}

concurrency:
  group: kernelwright-wheels-${{ github.ref }}
  cancel-in-progress: true

@shared_settings@

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      cells: ${{ steps.plan.outputs.cells }}
    steps:
      @set_up@
      - name: Choose the cells
        id: plan
        run: |
          kernelwright plan "$PROJECT" --json > "$RUNNER_TEMP/plan.json"
          python - "$RUNNER_TEMP/plan.json" >> "$GITHUB_OUTPUT" <<'END'
          import json, sys
          from packaging.version import Version

          def age(cell):
              # A free-threaded Python ends in t.
              return [Version(cell[axis].removesuffix("t")) for axis in ("torch", "cuda", "python")]

          cells = json.load(open(sys.argv[1]))["cells"]
          platforms = [[each for each in cells if each["platform"] == cell["platform"]] for cell in cells]
          chosen = {end(alike, key=age)["id"] for alike in platforms for end in (min, max)}
          print(f"cells={json.dumps(sorted(chosen))}")
          END

  test-wheels:
    name: build and test ${{ matrix.cell }}
    needs: plan
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.plan.outputs.cells) }}
    steps:
      @set_up@
      - uses: @restore@
        with:
          path: ${{ runner.temp }}/cache/compile-*
          key: kernelwright-wheels/${{ matrix.cell }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernelwright-wheels/${{ matrix.cell }}/
      - name: Build
        env:
          CELL: ${{ matrix.cell }}
          KERNELWRIGHT_CACHE_DIR: ${{ runner.temp }}/cache
          KERNELWRIGHT_FULL_TORCH: "1" # The tests need more of torch than its headers.
        run: kernelwright build "$PROJECT" --cell "$CELL" --out "$RUNNER_TEMP/dist"
      - uses: @save@
        if: always()
        with:
          path: ${{ runner.temp }}/cache/compile-*
          key: kernelwright-wheels/${{ matrix.cell }}/${{ github.run_id }}-${{ github.run_attempt }}
      - name: Test the wheel
        run: kernelwright test-wheels --project "$PROJECT" --wheels "$RUNNER_TEMP/dist"
      - uses: @upload@
        if: failure()
        with:
          name: logs-${{ matrix.cell }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/dist/logs
