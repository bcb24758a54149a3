# `make demo` and `make test` install what they need into .venv. After either, plain cargo works.
#
#   LIBTORCH=/path/to/libtorch   use an existing LibTorch 2.11
#   TORCH_INDEX=URL              take the torch wheel from another index, such as the CPU-only one
#   FEATURES=mpi                 build with MPI
#   ONLY="cartpole modes"        the sections that `make bench` runs
#   BASELINE=/path/to/kronrl     another kronrl build for `make bench` to compare with
#   BUNDLE_PYTHON_VERSION=3.12   the GPU machine's Python version, for `make gpu-bundle`

PYTHON ?= python3
BUNDLE_PYTHON_VERSION ?= 3.12
TORCH := torch==2.11.0
VENV := $(CURDIR)/.venv
PEERS := $(CURDIR)/.venv-peers
TARGET := $(or $(CARGO_TARGET_DIR),target)
KRONRL := $(TARGET)/release/kronrl
BUNDLE := $(TARGET)/gpu-bundle
BUNDLE_MAX_MIB := 64
BUNDLE_PLATFORMS := manylinux_2_28 manylinux_2_27 manylinux_2_17 manylinux2014
INSTALL_WHEEL := install --quiet --force-reinstall --no-deps --no-index --find-links "$(TARGET)/wheels" kronrl
export KRONRL_PYTHON ?= $(VENV)/bin/python

.PHONY: build demo test test-mpi test-install lint bench gpu-bundle wheel package libtorch

build: libtorch
	cargo build --release --features "$(FEATURES)"

demo: build
	$(KRONRL) train CartPole-v1

test: libtorch .venv/.test-tools
	cargo test --release
	$(MAKE) package
	"$(VENV)/bin/python" -m pytest --numprocesses=2

# Requires OpenMPI and libclang, so `make test` excludes it.
test-mpi: libtorch .venv/.test-tools
	cargo build --release --features mpi
	"$(VENV)/bin/python" -m pytest tests/python/mpi_cases.py

test-install: libtorch .venv/.test-tools
	scripts/test-install.sh

lint: libtorch .venv/.test-tools
	cargo fmt --check
	PYO3_PYTHON="$(VENV)/bin/python" cargo clippy --release --all-targets --features "$(FEATURES) python" -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --release --no-deps --lib
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"

# Builds the wheel into target/wheels.
wheel: libtorch .venv/.test-tools
	MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 "$(VENV)/bin/maturin" build --release --interpreter "$(VENV)/bin/python" --target-dir "$(TARGET)"

# Installs the wheel into .venv.
package: build wheel
	"$(VENV)/bin/pip" $(INSTALL_WHEEL)

bench: package .venv-peers/.installed
	cargo build --release --features "$(FEATURES)" --example from_rust
	"$(PEERS)/bin/pip" $(INSTALL_WHEEL)
	KRONRL_PYTHON="$(PEERS)/bin/python" "$(PEERS)/bin/python" benches/run.py --program "$(KRONRL)" $(if $(BASELINE),--baseline "$(BASELINE)") $(ONLY)

# Builds a directory whose run.sh checks and benchmarks a GPU on a machine with no Rust and no network.
gpu-bundle: wheel
	cargo build --release --example cuda_check
	rm -rf "$(BUNDLE)"
	mkdir -p "$(BUNDLE)/wheels"
	strip -o "$(BUNDLE)/cuda_check" "$(TARGET)/release/examples/cuda_check"
	cp scripts/gpu-bundle/run.sh scripts/gpu-bundle/check_package.py "$(BUNDLE)"
	cp --parents benches/*.py benches/peers/*.py "$(BUNDLE)"
	cp "$$(ls -t "$(TARGET)"/wheels/kronrl-*.whl | head -n 1)" "$(BUNDLE)/wheels"
	"$(VENV)/bin/pip" download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
		--implementation cp --python-version $(BUNDLE_PYTHON_VERSION) \
		$(foreach platform,$(BUNDLE_PLATFORMS),--platform $(platform)_$$(uname -m)) \
		--dest "$(BUNDLE)/wheels" -r scripts/gpu-bundle/requirements.txt
	@size=$$(du -sm --apparent-size "$(BUNDLE)" | cut -f1); echo "$(BUNDLE): $$size MiB"; \
		test "$$size" -le $(BUNDLE_MAX_MIB) || { echo "the bundle exceeds $(BUNDLE_MAX_MIB) MiB" >&2; exit 1; }

ifdef LIBTORCH
libtorch:
	@version=$$(grep -rhA1 'define TORCH_VERSION\b' "$(LIBTORCH)/include/torch" --include=version.h | grep -om1 '[0-9]*\.[0-9]*' | head -n1); \
		test "$$version" = 2.11 || { echo "kronrl requires LibTorch 2.11, but $(LIBTORCH) is $${version:-of an unknown version}" >&2; exit 1; }
	@test "$(LIBTORCH)" -ef .libtorch || ln -sfn "$(abspath $(LIBTORCH))" .libtorch
else
libtorch: .libtorch
endif

.libtorch: | .venv/bin/pip
	"$(VENV)/bin/pip" install --quiet $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") $(TORCH)
	ln -sfn .venv/lib/python3*/site-packages/torch .libtorch

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.test-tools: tests/requirements.txt | libtorch .venv/bin/pip
	"$(VENV)/bin/pip" install --quiet -r $<
	touch $@

.venv-peers/.installed: benches/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	"$(PEERS)/bin/pip" install --quiet -r $<
	touch $@
