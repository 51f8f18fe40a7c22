# shellcheck shell=bash
# Sourced by the other scripts, from the root of the checkout.

export BWKERNELS_CACHE_DIR="${BWKERNELS_CACHE_DIR:-$PWD/.cache/kernels}"

# Usage: set_up run|dev
# Makes .venv with what it takes to run the package, or to develop it, unless that is done already.
set_up() {
  local level=$1 state
  state="$PWD $(cksum <pyproject.toml)"
  if .venv/bin/python -c '' 2>/dev/null; then
    case "$(cat .venv/set-up 2>/dev/null)" in
      "$level $state" | "dev $state") return ;;
    esac
  else
    make_venv
  fi
  command -v cc >/dev/null || fail "kernels are linked with a C compiler: install one as 'cc'"
  echo "Installing into .venv; the first time takes a few minutes." >&2
  if [ "$level" = dev ]; then
    .venv/bin/python -m pip install -q --disable-pip-version-check -e '.[dev]' >&2
  else
    # With the torch that the dev extra pins, so that a later set-up does not download a second.
    .venv/bin/python -m pip install -q --disable-pip-version-check -e . \
      "$(grep -o 'torch==[0-9.]*' pyproject.toml)" >&2
  fi
  echo "$level $state" >.venv/set-up
}

make_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "bwkernels needs Python 3.10 or later: set PYTHON to such an interpreter"
  "$python" -m venv --clear .venv || {
    rm -rf .venv # Half a venv has a python but no pip, and would pass for a whole one.
    fail "could not make .venv (on Debian and Ubuntu, install python3-venv)"
  }
}

fail() {
  echo "error: $*" >&2
  exit 1
}
