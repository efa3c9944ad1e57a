#!/usr/bin/env bash
# Installs what the editor's tests need and does not find: code-server into the folder $1, and Chromium.
set -euo pipefail
prefix=$1

if [ ! -f "$prefix/.ready" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "the editor's tests take code-server from conda-forge: install micromamba" >&2
    exit 1
  }
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge code-server
  touch "$prefix/.ready"
fi

if [ -z "${CHROMIUM:-}" ] && ! command -v chromium >/dev/null; then
  if [ "$(id -u)" != 0 ]; then
    echo "the editor's tests need Chromium: install it, or set CHROMIUM to its executable" >&2
    exit 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
fi
