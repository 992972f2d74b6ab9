# A tag such as v0.1.0 becomes a release with a wheel for each supported Python.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

jobs:
  wheel:
    runs-on: ubuntu-22.04  # Its glibc is the oldest that the wheels then need.
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    env: {CC: gcc-12, CXX: g++-12, CUDAHOSTCXX: g++-12}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}"}
      - run: scripts/with_nvcc make wheel
      - name: Run the quickstart from the wheel
        run: |
          rm -rf .venv build
          python -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install --only-binary :all: dist/*.whl
          cd "$RUNNER_TEMP" && env/bin/python -m treadle.quickstart
      - uses: actions/upload-artifact@v4
        with: {name: "wheel-${{ matrix.python }}", path: dist/*.whl}

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-22.04
    permissions: {contents: write}
    steps:
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env: {GH_TOKEN: "${{ github.token }}"}
