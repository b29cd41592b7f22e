# Written by `kernelwright init --workflow`. A tag is released; a run by hand makes a nightly.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions: {}

concurrency:
  group: kernelwright-release-${{ github.ref }}

defaults:
  run:
    shell: bash

env:
  KERNELWRIGHT: "."
  PROJECT: "."
  # A hosted runner promises 14 GB of disk, for these two and the wheels. A torch that is done
  # makes room for the next. On a larger runner, raise them.
  KERNELWRIGHT_HOME_SIZE: 9G
  KERNELWRIGHT_CACHE_SIZE: 3G

jobs:
  sdist:
    name: sdist and plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      groups: ${{ steps.plan.outputs.groups }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Plan
        id: plan
        run: |
          groups=$(kernelwright release "$PROJECT" --list-groups)
          echo "groups=$groups" >> "$GITHUB_OUTPUT"
      - name: Build the sdist
        run: |
          options=(--step sdist)
          if [ "$GITHUB_REF_TYPE" != tag ]; then options+=(--nightly); fi
          kernelwright release "$PROJECT" --parts "$RUNNER_TEMP/parts" "${options[@]}"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: source
          path: ${{ runner.temp }}/parts/source

  # A group is one toolkit, arch set and platform. Its kernels are compiled once, for all torches and Pythons.
  build:
    name: build ${{ matrix.group }}
    needs: sdist
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 360
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        group: ${{ fromJSON(needs.sdist.outputs.groups) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: source
          path: ${{ runner.temp }}/parts/source
      # The key names the ref, so a tag takes only what its own earlier attempts compiled.
      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/cache/compile-*
          key: kernelwright/${{ matrix.group }}/${{ github.ref }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernelwright/${{ matrix.group }}/${{ github.ref }}/
      - name: Build, and compare with the plain compile
        timeout-minutes: 330 # leaves time to save the cache, from which a re-run goes on
        env:
          GROUP: ${{ matrix.group }}
          KERNELWRIGHT_CACHE_DIR: ${{ runner.temp }}/cache
        run: >-
          kernelwright release "$PROJECT" --parts "$RUNNER_TEMP/parts" --group "$GROUP"
          --step build --step self-check
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: always()
        with:
          path: ${{ runner.temp }}/cache/compile-*
          key: kernelwright/${{ matrix.group }}/${{ github.ref }}/${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: wheels-${{ matrix.group }}
          path: ${{ runner.temp }}/parts/wheels
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: failure()
        with:
          name: logs-${{ matrix.group }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/parts/work/*/dist/logs

  # This does nothing unless the settings say `combine = true`.
  combine:
    name: combine
    needs: build
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: source
          path: ${{ runner.temp }}/parts/source
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheels-*
          merge-multiple: true
          path: ${{ runner.temp }}/parts/wheels
      - name: Join the wheels of all torches
        run: kernelwright release "$PROJECT" --parts "$RUNNER_TEMP/parts" --step combine
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: wheels-combined
          path: ${{ runner.temp }}/parts/wheels/combined*
          if-no-files-found: ignore

  # Without the variable GPU_RUNNER this tests nothing, and the release's record says so.
  test-gpu:
    name: ${{ vars.GPU_RUNNER && 'test on a GPU' || 'no GPU to test on' }}
    needs: combine
    runs-on: ${{ vars.GPU_RUNNER || 'ubuntu-24.04' }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: source
          path: ${{ runner.temp }}/parts/source
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheels-*
          merge-multiple: true
          path: ${{ runner.temp }}/parts/wheels
      - name: Test
        env:
          GPU_RUNNER: ${{ vars.GPU_RUNNER }}
        run: >-
          kernelwright release "$PROJECT" --parts "$RUNNER_TEMP/parts" --step test
          ${GPU_RUNNER:+--require-gpu}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: wheels-gpu-tests
          path: ${{ runner.temp }}/parts/wheels/gpu-tests.json
          if-no-files-found: ignore

  assemble:
    name: assemble
    needs: test-gpu
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: source
          path: ${{ runner.temp }}/parts/source
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheels-*
          merge-multiple: true
          path: ${{ runner.temp }}/parts/wheels
      - name: Assemble
        env:
          GPU_RUNNER: ${{ vars.GPU_RUNNER }}
        run: >-
          kernelwright release "$PROJECT" --parts "$RUNNER_TEMP/parts" --step assemble
          --out "$RUNNER_TEMP/release" ${GPU_RUNNER:+--require-gpu}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: release
          path: ${{ runner.temp }}/release

  publish:
    name: publish
    needs: assemble
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write # for the GitHub release
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: ${{ runner.temp }}/release
      - name: Upload the files
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          cd "$RUNNER_TEMP/release"
          tag=$GITHUB_REF_NAME
          # The release exists already if the tag was made on GitHub's web page, or in a re-run.
          gh release view "$tag" > /dev/null || gh release create "$tag" --draft --verify-tag --generate-notes
          declare -A present
          assets=$(gh release view "$tag" --json assets --jq '.assets[] | "\(.name) \(.digest)"')
          while read -r name digest; do present[${name:-/}]=$digest; done <<< "$assets"
          missing=()
          for file in *; do
            if [ -d "$file" ]; then continue; fi
            if [ -z "${present[$file]+listed}" ]; then
              missing+=("$file")
            elif [ "${present[$file]}" != "sha256:$(sha256sum < "$file" | cut -c -64)" ] &&
              ! gh release download "$tag" --pattern "$file" --output - | cmp - "$file"; then
              echo "::error::The release has another $file. Delete it there, or release a new version."
              exit 1
            fi
          done
          # GitHub takes 80 uploads a minute and 500 an hour. Each may count as two of the
          # token's 1,000 requests an hour. So they go in batches, at most 400 in any hour.
          pause=$(( ${#missing[@]} > 400 ? 365 : 60 ))
          for (( first = 0; first < ${#missing[@]}; first += 40 )); do
            if (( first )); then sleep "$pause"; fi
            gh release upload "$tag" "${missing[@]:first:40}"
          done
          options=(--draft=false)
          if [[ $(jq --raw-output .version release.json) =~ ^[^+]*(a|b|rc|dev) ]]; then options+=(--prerelease); fi
          gh release edit "$tag" "${options[@]}"

  index:
    name: index
    needs: publish
    runs-on: ubuntu-24.04
    permissions:
      contents: write # for the gh-pages branch
      pages: write # to have that branch deployed
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install kernelwright
        run: |
          # A runner that persists keeps its Python's packages, but empties this folder.
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$KERNELWRIGHT"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
          path: ${{ runner.temp }}/release
      - name: Add the release to the index
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          repository="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          gh auth setup-git
          git init --quiet --initial-branch gh-pages "$RUNNER_TEMP/site"
          cd "$RUNNER_TEMP/site"
          git remote add origin "$repository"
          # Another release may push first. A concurrency group would cancel a job that waits.
          for _ in {1..20}; do
            if git ls-remote --exit-code origin refs/heads/gh-pages; then
              git fetch origin gh-pages
              git reset --hard FETCH_HEAD
            fi
            kernelwright index ../release --out whl --base-url "$repository/releases/download/$GITHUB_REF_NAME"
            # Pages then serves the files as they are, unless the branch holds a Jekyll site.
            if [ ! -e _config.yml ]; then touch .nojekyll; fi
            git add --all
            git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
              commit --allow-empty --message "Add $GITHUB_REF_NAME to the index"
            if git push origin gh-pages; then exit 0; fi
          done
          echo "::error::The index could not be pushed to gh-pages."
          exit 1
      # A push with a workflow's token need not start a deployment, so this asks for one.
      - name: Deploy the index
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          pages="repos/$GITHUB_REPOSITORY/pages"
          if [ "$(gh api "$pages" --jq '[.build_type, .source.branch, .source.path] | join(" ")')" != "legacy gh-pages /" ]; then
            echo "::error::In Settings > Pages, deploy from the root of the branch gh-pages. Then run this job again."
            exit 1
          fi
          gh api --method POST "$pages/builds" --silent
          cd "$RUNNER_TEMP/site"
          commit=$(git rev-parse HEAD)
          for _ in {1..60}; do
            built=$(gh api "$pages/builds" --jq '.[] | select(.status == "built") | .commit')
            git fetch --quiet origin gh-pages # A later release's commit holds this one too.
            if grep --quiet -e "$(echo "$commit"; git rev-list HEAD..FETCH_HEAD)" <<< "$built"; then exit 0; fi
            sleep 10
          done
          echo "::error::GitHub Pages has not deployed commit $commit of gh-pages in ten minutes."
          exit 1
