#!/usr/bin/env bash
# Sets up .venv when it is missing or out of date, then:
#   ./run.sh quickstart [--FIELD VALUE ...]   trains BDQL on the small bundled dataset
#   ./run.sh test [PYTEST OPTIONS]            runs the tests
#   ./run.sh setup                            only installs; setup-dev adds tests and extras
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  quickstart | setup) requirements=requirements.txt ;;
  test | setup-dev) requirements=requirements-dev.txt ;;
  *) sed -n '2,5s/^# //p' "$0" >&2; exit 2 ;;
esac

stamp=".venv/installed-$requirements"
if ! cat requirements.txt "$requirements" | cmp -s - "$stamp"; then
  python="${PYTHON:-python$(<.python-version)}"
  recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null; }
  recent "$python" || { echo "error: $python is missing or older than 3.14; install it or set PYTHON" >&2; exit 1; }
  "$python" -m venv .venv
  recent .venv/bin/python || { echo "error: .venv was made by an older Python; delete it" >&2; exit 1; }
  if [[ $(uname) == Linux ]] && ! nvidia-smi >/dev/null 2>&1; then
    # With no GPU, spare several GB of CUDA: try pip's own sources, then PyTorch's CPU index.
    torch="$(grep '^torch==' requirements.txt)+cpu"
    .venv/bin/pip install -q --no-deps "$torch" 2>/dev/null ||
      .venv/bin/pip install -q --no-deps "$torch" --index-url https://download.pytorch.org/whl/cpu ||
      echo "found no CPU build of PyTorch; installing the default one" >&2
  fi
  echo "installing $requirements into .venv" >&2
  .venv/bin/pip install -q -r "$requirements"
  cat requirements.txt "$requirements" >"$stamp"
fi

case "$1" in
  quickstart) exec .venv/bin/python algorithms/bdql.py --config configs/bdql/quickstart.yaml "${@:2}" ;;
  test) exec .venv/bin/python -m pytest -n 2 "${@:2}" ;;
esac
