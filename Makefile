# rustup's folder is not on PATH in the shell that installed it.
export PATH := $(PATH):$(HOME)/.cargo/bin

TARGET := $(or $(CARGO_TARGET_DIR),target)
DORMOUSE := $(TARGET)/release/dormouse
RUFF_VERSION := 0.17.8
RUFF := $(TARGET)/ruff-$(RUFF_VERSION)/bin/ruff
VSOCK_VERSION := 0.3.0
VSOCK := $(TARGET)/vsock-$(VSOCK_VERSION)/bin

.PHONY: run build test test-full lint bench openapi setup setup-test
.NOTPARALLEL:

run: build
	@$(DORMOUSE) up >/dev/null
	@$(DORMOUSE) chat shell --new -m 'echo "Hello from $$(hostname), a microVM running $$(uname -sr)."'
	@echo 'The server is still running. Try `$(DORMOUSE) chat shell`, and stop it with `$(DORMOUSE) down`.' >&2

build: setup
	cargo build --release --locked

test: lint
	cargo test --workspace --locked

# Adds the slow tests, and runs the rest again with the portable way of saving RAM.
test-full: lint $(VSOCK)/vhost-device-vsock
	PATH="$(abspath $(VSOCK)):$$PATH" cargo test --workspace --locked -- --include-ignored
	DORMOUSE_TEST_SAVE_RAM=full cargo test --workspace --locked --test vm

lint: setup-test $(RUFF)
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(RUFF) check --no-cache --quiet crates
	shellcheck .ci/run scripts/*.sh recipes/*/*.sh

bench: build
	$(DORMOUSE) bench
	cargo bench --locked --bench boot

# Rewrites docs/openapi.json from the code.
openapi:
	UPDATE_OPENAPI=1 cargo test --workspace --locked --test vm openapi_document

setup:
	@scripts/setup.sh

setup-test:
	@scripts/setup.sh test

$(RUFF): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/ruff-$(RUFF_VERSION)
	$(TARGET)/ruff-$(RUFF_VERSION)/bin/pip install --quiet ruff==$(RUFF_VERSION)

$(VSOCK)/vhost-device-vsock: | setup-test
	cargo install --quiet --locked --debug --root $(dir $(VSOCK)) vhost-device-vsock@$(VSOCK_VERSION)
