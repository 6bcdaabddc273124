PYTHON ?= python3
PYTEST_FLAGS ?=
BENCH_FLAGS ?=
SOAK_FLAGS ?=
KERNEL_FLAGS ?=
KIND_IMAGE ?=

BIN := .venv/bin
PACKAGES := conntrack git iproute2 iptables nftables openssl python3-nftables python3-venv util-linux
# Workers mostly wait, so two cores are enough.
PARALLEL := --numprocesses 4 --dist loadgroup
# The API servers collect garbage less often, which leaves the cores to the tests.
# Without bytecode, each worker spends seconds on rewriting the same assertions.
TEST_SETTINGS := GOGC=250 PYTHONDONTWRITEBYTECODE=
UNPACKED := .cache/packages
OTHER_NFTS := .cache/nft-bullseye .cache/nft-bookworm .cache/nft-trixie
KIND_KUBECTL := kubectl --context kind-kproxy
OPEN_METRICS := sed 's/127\.0\.0\.1/0.0.0.0/'
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--custom-compile-command 'make lock' pyproject.toml

.PHONY: test test-long test-kernels demo bench soak lint parity setup packages lock
.PHONY: image manifests test-packaging e2e kind-up kind-down test-kind

test: lint $(UNPACKED)/prometheus $(OTHER_NFTS) .cache/neighbours
	$(TEST_SETTINGS) $(BIN)/pytest -m 'not long' $(PARALLEL) $(PYTEST_FLAGS)

test-long: setup $(OTHER_NFTS) .cache/neighbours
	$(TEST_SETTINGS) $(BIN)/pytest -m long $(PARALLEL) $(PYTEST_FLAGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: setup .cache/neighbours
	$(BIN)/pytest tests/packets --implementation=kube-proxy $(PARALLEL) $(PYTEST_FLAGS)

test-kernels: setup
	@hack/install-packages busybox-static debian-archive-keyring kmod mmdebstrap qemu-system-x86
	@hack/install-packages ipset ipvsadm
	$(BIN)/python -m hack.kernels $(KERNEL_FLAGS)

demo: setup
	@$(BIN)/python -m hack.demo

bench: setup
	$(BIN)/python -m hack.benchmarks $(BENCH_FLAGS)

soak: setup
	$(BIN)/python -m hack.soak $(SOAK_FLAGS)

image:
	deploy/build-image

manifests: setup
	$(BIN)/python -m hack.manifests

test-packaging: setup
	$(BIN)/pytest tests/deploy/packaging

e2e: test-packaging $(UNPACKED)/containerd
	@hack/install-packages buildah debian-archive-keyring mmdebstrap
	$(BIN)/python -m tests.e2e.images
	$(BIN)/pytest tests/e2e --confcutdir tests/e2e --exitfirst --verbose $(PYTEST_FLAGS)

kind-up:
	deploy/build-image .cache/kproxy.tar
	kind get clusters | grep -qx kproxy || \
		kind create cluster --name kproxy --config deploy/kind.yaml $(KIND_IMAGE:%=--image %)
	kind load image-archive --name kproxy .cache/kproxy.tar
	$(OPEN_METRICS) deploy/daemonset.yaml | $(KIND_KUBECTL) apply --filename -
	$(KIND_KUBECTL) --namespace kube-system rollout status daemonset/kproxy --timeout 4m
	$(KIND_KUBECTL) --namespace kube-system rollout status deployment/coredns --timeout 4m
	tests/e2e/check --context kind-kproxy

kind-down:
	kind delete cluster --name kproxy

test-kind: setup $(UNPACKED)/containerd
	@hack/install-packages aardvark-dns buildah debian-archive-keyring mmdebstrap netavark podman
	$(BIN)/python -m hack.kind

setup: packages .venv/installed

packages:
	@hack/install-packages $(PACKAGES)

# Newer distributions have promtool in a package of its own.
$(UNPACKED)/prometheus:
	@hack/unpack-packages $(UNPACKED) '^(prometheus|promtool)$$'
	@touch $@

.cache/nft-%:
	@hack/install-packages debian-archive-keyring mmdebstrap
	@hack/unpack-release $* $@ nftables

.cache/neighbours:
	@hack/install-packages debian-archive-keyring mmdebstrap
	@hack/unpack-release bookworm $@ containernetworking-plugins coreutils dash dbus-daemon \
		firewalld grep iptables netbase sed ufw

$(UNPACKED)/containerd:
	@hack/unpack-packages $(UNPACKED) catatonit containerd containernetworking-plugins runc
	@touch $@

.venv/installed: requirements/dev.txt pyproject.toml | packages
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Python 3.11 or later is needed: run make with PYTHON=python3.11' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes --requirement requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

lock:
	$(COMPILE) --output-file requirements/runtime.txt
	$(COMPILE) --extra dev --constraint requirements/runtime.txt --output-file requirements/dev.txt
