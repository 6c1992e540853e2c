#!/usr/bin/env bash
# Installs the last commit as a wheel and from its git URL, and runs the main job with each, far
# from the checkout.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

main_job() {
  "$1/bin/tp-plan" plan llama-3-8b --cluster h100:8 --tp 2 -o plan.json >/dev/null
  "$1/bin/tp-plan" verify plan.json
  "$1/bin/tp-plan" report plan.json -o report.html >/dev/null
  "$1/bin/python" - <<'PYTHON'
import tp_plan
plan = tp_plan.plan("llama-tiny", "cpu:2", seq_len=32, tp=2)
losses = tp_plan.run(plan, steps=3)["losses"]
assert losses[2] < losses[0], losses
plan.save("tiny.json")
PYTHON
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
    mpirun -np 2 "$1/bin/tp-plan" run tiny.json --steps 2 >/dev/null
}

git clone -q "$checkout" source
python3 -m venv from-wheel
from-wheel/bin/pip wheel -q --no-deps -w wheels ./source
rm -rf source
from-wheel/bin/pip install -q --no-index wheels/*.whl
main_job from-wheel
# Only the C and C++ runtimes may come from the machine.
if ldd from-wheel/lib/*/site-packages/tp_plan/_core*.so |
  grep -Ev "$work|linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so"; then
  echo "The wheel does not bundle the libraries above." >&2
  exit 1
fi
if readelf -d from-wheel/lib/*/site-packages/tp_plan/*.so | grep NEEDED.*openblas; then exit 1; fi
du -h wheels/*.whl

python3 -m venv from-git
from-git/bin/pip install -q "git+file://$checkout"
main_job from-git
echo "The wheel and the install from git both work."
