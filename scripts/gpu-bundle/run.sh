#!/bin/sh
# Runs the CUDA check and the GPU benchmarks of the bundle that holds this script.
# It requires torch 2.11.0, JAX with its CUDA plugin, flax, optax, matplotlib and seaborn, but no
# Rust and no network.
set -u

all_sections="check package gpu_cartpole gpu_modes gpu_shapes gpu_pong"
usage="usage: $0 [SECTION...]

Sections (default: all): $all_sections

Environment variables:
  PYTHON      the interpreter that has torch and JAX (default: python3)
  REPEATS     runs of each benchmark job, of which the median is printed (default: 1)
  TIMEOUT     seconds for each check, and for each benchmark job (default: 180)
  DEVICE      kronrl's device in every section but \`check\` (default: cuda)
  STEP_SCALE  multiplies the step counts of the GPU-sized jobs (default: 1)"

for section in "$@"; do
    case " $all_sections " in
    *" $section "*) continue ;;
    esac
    case $section in
    -h | --help) echo "$usage" && exit 0 ;;
    *) printf 'error: unknown section `%s`\n%s\n' "$section" "$usage" >&2 && exit 2 ;;
    esac
done

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
timeout=${TIMEOUT:-180}
device=${DEVICE:-cuda}
step_scale=${STEP_SCALE:-1}
start=$(date +%s)

site=$(mktemp -d) || exit 1
trap 'rm -rf "$site"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# The binaries' rpaths do not hold on this machine, so LibTorch is found through LD_LIBRARY_PATH.
torch_directory=$("$python" -c '
import importlib.util, sys
spec = importlib.util.find_spec("torch")
if spec is None:
    sys.exit(f"error: {sys.executable} has no torch: set PYTHON to an interpreter that does")
print(spec.submodule_search_locations[0])') || exit 1
export LD_LIBRARY_PATH="$torch_directory/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1
# Environment workers must use the interpreter that the wheels are installed for.
unset KRONRL_PYTHON

install_wheels() {
    [ -x "$site/bin/kronrl" ] ||
        PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \
            --no-index --no-deps --no-compile --no-cache-dir --target "$site" "$bundle"/wheels/*.whl
}

run_with_timeout() {
    timeout --foreground --verbose --kill-after=5 "$timeout" "$@"
}

run_section() {
    case $1 in
    check)
        run_with_timeout "$bundle/cuda_check"
        ;;
    package)
        install_wheels && run_with_timeout "$python" "$bundle/check_package.py" \
            --device "$device" --step-scale "$step_scale"
        ;;
    *)
        install_wheels && "$python" "$bundle/benches/run.py" "$1" --program "$site/bin/kronrl" \
            --repeats "${REPEATS:-1}" --timeout "$timeout" \
            --gpu-device "$device" --gpu-step-scale "$step_scale"
        ;;
    esac
}

gpu=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null) || gpu=none
echo "GPU and driver: $gpu. CPU cores: $(nproc)."

failed_sections=
for section in ${*:-$all_sections}; do
    printf '\n## %s\n' "$section"
    section_start=$(date +%s)
    if run_section "$section"; then
        result=finished
    else
        result="failed with status $?"
        failed_sections="$failed_sections $section"
    fi
    printf '\n%s %s in %d s.\n' "$section" "$result" $(($(date +%s) - section_start))
done

printf '\nTotal: %d s. Failed sections:%s.\n' $(($(date +%s) - start)) "${failed_sections:- none}"
[ -z "$failed_sections" ]
