# rustup's folder is not on PATH in the shell that installed it.
export PATH := $(PATH):$(HOME)/.cargo/bin

TARGET := $(or $(CARGO_TARGET_DIR),target)
ARCH := $(shell uname -m)
IS_ROOT := $(if $(filter 0,$(shell id -u)),yes)
NPM_ARCH := $(if $(filter aarch64,$(ARCH)),arm64,x64)
DORMOUSE := $(TARGET)/release/dormouse
RUFF_VERSION := 0.17.8
RUFF := $(TARGET)/ruff-$(RUFF_VERSION)/bin/ruff
MITMPROXY_VERSION := 11.0.2
MITMPROXY := $(TARGET)/mitmproxy-$(MITMPROXY_VERSION)/bin
# Clients that tests run in guests, so they are for the base template's Python.
GUEST_PYTHON := $(TARGET)/guest-python
GUEST_PACKAGES := grpcio==1.76.0 websockets==15.0.1
WEB_TOOLS := web/node_modules/.package-lock.json
GITEA_VERSION := 1.25.5
GITEA := $(TARGET)/gitea/bin/gitea
CADDY := $(TARGET)/caddy/usr/bin/caddy
REGISTRY := $(TARGET)/registry/usr/bin/docker-registry
# E2B's and MCP's own clients, and what mypy needs in order to read the code interpreter.
SDK := $(TARGET)/sdk/bin/mypy
SDK_PACKAGES := e2b==2.68.0 e2b-code-interpreter==2.11.15 e2b-desktop==2.7.2 mcp==2.4.1 aiosmtpd==1.4.6 mypy==2.5.0
OLD_SDK := $(TARGET)/sdk-old/bin/python
# E2B's JavaScript SDK needs a newer Node.js than Debian has.
NODE := $(TARGET)/node/node
EXAMPLE_TOOLS := examples/typescript/node_modules/.package-lock.json
SEAWEEDFS := $(TARGET)/seaweedfs/bin/weed
S3_CLIENT := $(TARGET)/s3-client/bin/git-remote-s3
DOVECOT := $(TARGET)/dovecot/usr/sbin/dovecot
MCP_SERVER := $(TARGET)/mcp-server/node_modules/.package-lock.json
LLAMA := $(TARGET)/llama/bin/llama-server
GGUF := $(TARGET)/gguf/bin/hf
MODELS := $(TARGET)/gguf/model.gguf $(TARGET)/gguf/tiny.gguf
SYSTEMS := $(TARGET)/systems/debian.tar $(TARGET)/systems/cloud.tar
ARM64 := $(if $(filter x86_64,$(ARCH)),$(TARGET)/arm64/busybox arm64-init)
PEER_VERSION := 0.7.11
PEER := $(TARGET)/microsandbox-$(PEER_VERSION)/microsandbox/_bundled
# The release whose sleeping and running sandboxes the upgrade test takes over.
RELEASED_COMMIT := 336464f
RELEASED := $(TARGET)/released-$(RELEASED_COMMIT)/dormouse
FIXTURES := crates/dormouse/tests/vm/fixtures
TEST_TOOLS := $(DOVECOT) $(MCP_SERVER) $(SEAWEEDFS) $(S3_CLIENT) $(GUEST_PYTHON) $(GITEA) $(CADDY) $(REGISTRY) $(SDK) $(OLD_SDK) $(NODE) $(EXAMPLE_TOOLS)
# Clippy compiles the workspace's crates for the tests, which saves checking every dependency a second time.
CARGO_WITH_CLIPPY := RUSTC_WORKSPACE_WRAPPER=$(abspath scripts/rustc-with-clippy.sh) cargo
# Most of these threads only wait for their scenario. DORMOUSE_TEST_SLOTS is what bounds the load.
TEST_THREADS := --test-threads $(shell echo $$((16 * $$(nproc))))
RUN_TESTS := $(CARGO_WITH_CLIPPY) test --workspace --locked --tests -- $(TEST_THREADS)
RUN_VM_TESTS := $(CARGO_WITH_CLIPPY) test --workspace --locked --test vm -- $(TEST_THREADS)
RUN_DOC_TESTS := $(CARGO_WITH_CLIPPY) test --workspace --locked --doc
# Groups of the tests in crates/dormouse/tests/vm.
ABOVE_THE_MACHINE := acp:: api:: app:: automation:: background:: boxes::services:: browsers:: gateway::approvals:: \
	gateway::clients:: gateway::policy:: gateway::protocols:: harnesses:: https:: memory:: operations:: package:: \
	quotas:: repositories:: templates:: tools:: end_users:: idempotency:: revoking:: unknown_fields:: upgrade:: \
	after_a_restore an_mcp_client_creates deleted_during_a_backup e2b::the_javascript_sdk:: python_2_45 pythons_builder \
	e2b::the_python_sdk:: with_no_byte_free paused_turns:: lifecycle::a_sandbox_whose_sources_go:: lifecycle::a_sandbox_that_idles_quickly:: sleep::a_hold:: \
	cancel_stops_the chats::a_shell_turn:: chats::the_chat_command:: chats::the_event_log:: e2b::the_python_sdks_network:: \
	the_sdks_find_a_sandbox
ON_CONTAINERS_TOO := a_fast_writer running_out_of_memory
ON_THE_KERNEL := boxes::systems:: files:: forks:: gateway::basics:: ports:: processes:: seal:: sleep::
ON_THE_DRIVER := acp:: backups:: chats:: crashes:: files:: firecracker:: forks:: full_disk:: gateway::basics:: \
	gateway::secrets:: harnesses::claude_code lifecycle:: limits:: machines:: ports:: processes:: quotas:: seal:: \
	sleep:: spares:: trouble:: templates::dockerfiles::a_templates_server:: is_started_ahead python_drives_a_sandbox
# Tests that those names match too, but that are soaks or do not depend on the driver.
NOT_ON_KVM := dockerfiles::an_unfinished_build:: a_delegated_cgroup dockerfiles::a_multi_stage_dockerfile:: a_resume_that_goes_wrong \
	hundreds_of_life_cycles the_benchmark

.PHONY: arm64-init run build release package client test test-full test-kvm test-ready test-on-vms test-on-containers \
	lint lint-rust lint-others bench bench-app bench-gateway bench-kvm generate openapi \
	setup setup-compiler setup-test setup-full
.NOTPARALLEL:
.DELETE_ON_ERROR:

run: build
	@scripts/allow-namespaces.sh $(DORMOUSE)
	@said=$$($(DORMOUSE) up 2>&1) || { echo "$$said" >&2; exit 1; }
	@$(DORMOUSE) status >&2
	@$(DORMOUSE) chat shell --new -m 'echo "Hello from $$(hostname), a microVM running $$(uname -sr)."'
	@$(DORMOUSE) pair >&2
	@echo 'The server is still running. Open the link, or try `$(DORMOUSE) chat shell`. Stop it with `$(DORMOUSE) down`.' >&2

# A quick build, with only the hot crates fully optimised.
build: setup
	cargo build --release --locked --config .cargo/quick.toml

release: setup
	cargo build --release --locked

package: release
	@scripts/package.sh $(DORMOUSE) $(TARGET)/package

# The CLI without the server, for a Mac or any other Unix.
client:
	cargo build --release --locked -p dormouse --no-default-features --target-dir $(TARGET)/client

# As root, what does not depend on the kind of machine is tested on containers, which takes a third of the time.
# Tests often wait, so the two halves run side by side.
test: test-ready
ifeq ($(IS_ROOT),yes)
	@$(MAKE) --no-print-directory test-on-containers & containers=$$!; \
		$(MAKE) --no-print-directory test-on-vms; vms=$$?; wait $$containers && exit $$vms
else
	$(RUN_TESTS)
	$(RUN_DOC_TESTS)
endif

test-on-vms:
	$(RUN_TESTS) $(addprefix --skip ,$(ABOVE_THE_MACHINE))

# These tests wait the most, above all for a template that another builds, so they get a further slot.
test-on-containers:
	DORMOUSE_TEST_DRIVER=container DORMOUSE_TEST_SLOTS=$$(($$(nproc) + 1)) \
		$(RUN_TESTS) $(ABOVE_THE_MACHINE) $(ON_CONTAINERS_TOO)
	$(RUN_DOC_TESTS)

# Runs every test on VMs, the slow ones too. Then some again: with the portable way of saving RAM, on the lean kernel,
# and on containers.
test-full: setup-full test-ready client $(LLAMA) $(MODELS) $(SYSTEMS) $(ARM64) $(RELEASED)
	DORMOUSE_TEST_RELEASED_PROGRAM=$(abspath $(RELEASED)) $(RUN_TESTS) --include-ignored
	DORMOUSE_TEST_SAVE_RAM=full $(RUN_VM_TESTS)
	DORMOUSE_TEST_KERNEL=lean $(RUN_VM_TESTS) --include-ignored $(ON_THE_KERNEL)
	@if [ "$(IS_ROOT)" ]; then set -x; export DORMOUSE_TEST_DRIVER=container; $(RUN_VM_TESTS) && \
		$(RUN_VM_TESTS) --ignored boxes::desktop boxes::model soak::; \
	else echo 'SKIPPED: the suite on containers, which need root' >&2; fi

# Runs the groups that depend on the driver on KVM: on Firecracker, on Firecracker under its jailer, and on QEMU.
test-kvm: setup-test release $(GUEST_PYTHON) $(REGISTRY) $(SDK)
	scripts/kvm/run.sh test --include-ignored $(addprefix --skip ,$(NOT_ON_KVM)) $(ON_THE_DRIVER)

# The other linters and the tests' tools take the time in which the compiler leaves a core idle.
# So do the system's packages, unless sudo might ask for a password in the middle of the compiler's output.
test-ready: $(if $(IS_ROOT),setup-compiler,setup-test)
	@nice $(MAKE) --silent lint-others $(TEST_TOOLS) & others=$$!; \
		$(MAKE) --no-print-directory lint-rust; rust=$$?; wait $$others && exit $$rust

lint: lint-rust lint-others

# The last line lints the CLI without the server. Naming the workspace lets it reuse the compiled dependencies.
lint-rust: setup-compiler
	cargo fmt --all --check
	$(CARGO_WITH_CLIPPY) test --workspace --locked --all-targets --no-run
	$(CARGO_WITH_CLIPPY) test --workspace --locked --no-default-features --bin dormouse --no-run

lint-others: setup-test $(RUFF) $(SDK) $(WEB_TOOLS) $(EXAMPLE_TOOLS)
	$(RUFF) check --no-cache --quiet crates examples recipes
	$(SDK) --strict --cache-dir $(TARGET)/mypy --no-error-summary --allow-untyped-calls --follow-untyped-imports \
		examples/python recipes/code-interpreter
	$(SDK) --strict --cache-dir $(TARGET)/mypy --no-error-summary recipes/model
	npm --prefix examples/typescript run --silent lint
	npm --prefix web run --silent lint
	shellcheck .ci/run scripts/*.sh scripts/kvm/*.sh recipes/*/*.sh crates/agent/src/repository/scripts/*.sh $(FIXTURES)/*.sh \
		packaging/p* packaging/apparmor-profile packaging/release-cgroup

bench: setup-full release bench-gateway bench-app
	$(DORMOUSE) bench
	cargo bench --locked --bench boot --bench import --bench memory

bench-kvm: setup-test release $(REGISTRY) $(PEER)
	DORMOUSE_BENCH_PEER=$(abspath $(PEER)) scripts/kvm/run.sh bench $(PARTS)

bench-app: $(WEB_TOOLS)
	$(RUN_VM_TESTS) opening_a_long_chat --ignored --nocapture

bench-gateway: $(MITMPROXY)/mitmdump
	PATH="$(abspath $(MITMPROXY)):$$PATH" cargo bench --locked --bench gateway

# Rewrites the files that are generated from the code.
generate: openapi $(WEB_TOOLS)
	UPDATE_DOCS=1 $(RUN_TESTS) reference::
	npm --prefix web run --silent types

openapi:
	UPDATE_OPENAPI=1 $(RUN_VM_TESTS) openapi_document

setup:
	@scripts/setup.sh

setup-compiler:
	@scripts/setup.sh compiler

setup-test:
	@scripts/setup.sh test

setup-full:
	@scripts/setup.sh full

$(WEB_TOOLS): web/package-lock.json | setup-test
	npm --prefix web ci

$(GUEST_PYTHON): | $(RUFF)
	$(dir $(RUFF))pip install --quiet --target $@ --only-binary :all: --python-version 3.11 \
		--platform manylinux2014_$(ARCH) $(GUEST_PACKAGES)

# Debian has no forge. Without micromamba the tests that need one say that they were skipped.
$(GITEA):
	! command -v micromamba >/dev/null || \
		micromamba create -y -q -p $(abspath $(TARGET)/gitea) -c conda-forge gitea=$(GITEA_VERSION)

# Nor an S3 server that has STS.
$(SEAWEEDFS):
	! command -v micromamba >/dev/null || \
		micromamba create -y -q -p $(abspath $(TARGET)/seaweedfs) -c conda-forge seaweedfs=4.18

$(S3_CLIENT): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/s3-client
	$(TARGET)/s3-client/bin/pip install --quiet git-remote-s3==0.4.2

# Installing the package would start a web server.
$(CADDY): | setup-test
	mkdir -p $(TARGET)/caddy
	cd $(TARGET)/caddy && apt-get download -qq caddy 2>/dev/null && dpkg-deb -x caddy_*.deb . && rm caddy_*.deb

# Likewise. Busybox is what the tests make their images of.
$(REGISTRY): | setup-test
	mkdir -p $(TARGET)/registry
	cd $(TARGET)/registry && apt-get download -qq busybox-static docker-registry 2>/dev/null && \
		dpkg-deb -x busybox-static_*.deb . && dpkg-deb -x docker-registry_*.deb . && rm ./*.deb

$(DOVECOT): | setup-test
	mkdir -p $(TARGET)/dovecot
	cd $(TARGET)/dovecot && apt-get download -qq dovecot-core dovecot-imapd libsodium23 libunwind8 2>/dev/null && \
		for package in *.deb; do dpkg-deb -x "$$package" . || exit; done && rm ./*.deb

$(MCP_SERVER): | setup-test
	npm install --silent --ignore-scripts --no-audit --no-package-lock --prefix $(TARGET)/mcp-server \
		@modelcontextprotocol/server-everything@2026.8.31

$(LLAMA):
	! command -v micromamba >/dev/null || \
		micromamba create -y -q -p $(abspath $(TARGET)/llama) -c conda-forge 'llama.cpp=9222=cpu*'

$(GGUF): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/gguf
	$(TARGET)/gguf/bin/pip install --quiet gguf==0.19.0 huggingface_hub==2.8.0 numpy==2.4.6

$(MODELS): | $(GGUF)
	$(TARGET)/gguf/bin/python $(FIXTURES)/to_gguf.py $(if $(findstring tiny,$(@F)),135M,360M) $@

$(TARGET)/systems/debian.tar: | setup-test
	mkdir -p $(@D)
	mmdebstrap --quiet --variant=apt --include=curl,dbus,systemd-sysv bookworm $@

# Its systemd and its services are those of Ubuntu's recent releases.
$(TARGET)/systems/cloud.tar: $(FIXTURES)/cloud.sh | setup-test
	mkdir -p $(@D)
	mmdebstrap --quiet --variant=apt --customize-hook='chroot "$$1" sh <$(abspath $<)' trixie $@ \
		--include=cloud-init,curl,dbus,libpam-systemd,netplan.io,systemd-resolved,systemd-sysv,systemd-timesyncd,udev

$(TARGET)/arm64/busybox: | setup-test
	mkdir -p $(@D)
	mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu --include=busybox-static bookworm - | \
		tar -xO ./bin/busybox >$@

# A shallow clone lacks the commit, and the test then says that it was skipped. The test does not need the app.
$(RELEASED): | setup-test
	! git cat-file -e '$(RELEASED_COMMIT)^{commit}' || { \
		mkdir -p $(@D)/source && git archive $(RELEASED_COMMIT) | tar -x -C $(@D)/source && \
		DORMOUSE_WEB_DIST=$(abspath web/public) cargo build --locked -p dormouse \
			--manifest-path $(@D)/source/Cargo.toml --target-dir $(@D)/build && \
		mv $(@D)/build/debug/dormouse $@ && rm -r $(@D)/source $(@D)/build; }

arm64-init: | setup-full
	scripts/arm64-init.sh $(TARGET)/arm64

$(SDK): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/sdk
	$(TARGET)/sdk/bin/pip install --quiet $(SDK_PACKAGES) \
		$$(grep -E '^(ipython|jupyter_client|tornado)==' recipes/code-interpreter/requirements.txt)

$(OLD_SDK): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/sdk-old
	$(TARGET)/sdk-old/bin/pip install --quiet e2b==2.45.1 || { rm -r $(TARGET)/sdk-old; false; }

$(NODE): | setup-test
	npm install --silent --ignore-scripts --no-audit --no-package-lock --prefix $(TARGET)/node node-linux-$(NPM_ARCH)@22.24.0
	ln -s node_modules/node-linux-$(NPM_ARCH)/bin/node $@

$(EXAMPLE_TOOLS): examples/typescript/package-lock.json | setup-test
	npm --prefix examples/typescript ci --loglevel error

$(PEER): | $(RUFF)
	$(dir $(RUFF))pip install --quiet --no-deps --target $(TARGET)/microsandbox-$(PEER_VERSION) microsandbox==$(PEER_VERSION)

$(MITMPROXY)/mitmdump: | setup-test
	/usr/bin/python3 -m venv $(dir $(MITMPROXY))
	$(MITMPROXY)/pip install --quiet mitmproxy==$(MITMPROXY_VERSION)

$(RUFF): | setup-test
	/usr/bin/python3 -m venv $(TARGET)/ruff-$(RUFF_VERSION)
	$(TARGET)/ruff-$(RUFF_VERSION)/bin/pip install --quiet ruff==$(RUFF_VERSION)
