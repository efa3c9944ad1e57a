#!/usr/bin/env bash
# Runs the test files in turn. One that fails gets a second try, since a browser can lose a key.
set -euo pipefail

run() { node --test --test-reporter=spec "$1"; }

for file in test/*.test.mjs; do
  run "$file" || { echo "$file FAILED, and runs once more" && run "$file"; }
done
