name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, for its Chromium package; and as root, for the tests with two users.
    container:
      image: python:3.11-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
      - name: Try the newest Snakemake, with its newest dependencies
        if: github.event_name == 'schedule'
        run: make test-newest
