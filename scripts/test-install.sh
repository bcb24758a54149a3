#!/usr/bin/env bash
# Installs kronrl in every documented way, outside the checkout, and trains with each.
# The git installs use the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
libtorch="$root/.libtorch"
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
unset LIBTORCH LD_LIBRARY_PATH KRONRL_PYTHON VIRTUAL_ENV PYTHONPATH CARGO_TARGET_DIR

# Trains CartPole with the given command in an empty directory, and checks that it was solved.
check_training() {
    (cd "$(mktemp -d -p "$temp_directory")" && "$@" train CartPole-v1 --json 2>/dev/null) |
        python3 -c 'import json, sys; assert json.load(sys.stdin)["mean_return"] >= 475'
    echo "ok: $*"
}

# Installs the package into a clean virtual environment, and runs its command and its API.
check_pip_install() {
    python3 -m venv "$temp_directory/venv"
    "$temp_directory/venv/bin/pip" install --quiet "$1"
    check_training "$temp_directory/venv/bin/kronrl"
    "$temp_directory/venv/bin/python" -c '
import kronrl
model = kronrl.A2C("gym:CartPole-v1").learn(30_000)
assert model.metrics["rollout/ep_rew_mean"] > 100'
    rm -rf "$temp_directory/venv"
}

CARGO_TARGET_DIR="$target" make -C "$root" package
(cd "$root" && cargo package --no-verify --allow-dirty --target-dir "$temp_directory/archive")
cd "$temp_directory"
check_pip_install "$(ls -t "$target"/wheels/kronrl-*.whl | head -n 1)"
check_pip_install "git+file://$root"

# Reusing the checkout's target directory avoids compiling LibTorch's bindings three more times.
run_with_libtorch() { LIBTORCH="$libtorch" CARGO_TARGET_DIR="$target" "$@"; }

run_with_libtorch cargo install --quiet --locked --root from-git --git "file://$root"
check_training "$temp_directory/from-git/bin/kronrl"

tar -xf archive/package/kronrl-*.crate
unpacked=$(echo "$temp_directory"/kronrl-*)
run_with_libtorch cargo install --quiet --locked --root from-archive --path "$unpacked"
check_training "$temp_directory/from-archive/bin/kronrl"

# A dependent crate, with the build script from docs/install.md.
cargo new --quiet --vcs none dependent
cp "$root/Cargo.lock" dependent/
cp "$root/examples/own_env.rs" dependent/src/main.rs
awk '/^```rust/ { inside = 1; next } /^```/ { inside = 0 } inside' "$root/docs/install.md" >dependent/build.rs
printf 'kronrl = { path = "%s" }\nrand = { version = "0.10", default-features = false }\n' "$unpacked" >>dependent/Cargo.toml
(cd dependent && run_with_libtorch cargo build --quiet --release)
"$target/release/dependent" | grep "mean return"
echo "install: 5 passed, 0 failed"
