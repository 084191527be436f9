# Needs Rust, make, a C compiler and Python 3, and for the tests Chromium and haproxy. Everything else is installed into CACHE on first use.
# Set MONGO_BIN to a folder that holds mongod to use your own.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shardgate
INSTALL := python3 integration/setup/install.py
PYTHON := "$(CACHE)/python/bin/python"
WITH_MONGOD := MONGO_BIN="$(or $(MONGO_BIN),$(CACHE)/mongodb-8.0/bin)"
# The commit that `test-upgrade` upgrades from.
RELEASE := fb3c885
RELEASED := $(CACHE)/release-$(RELEASE)

# Client suites run against MONGODB_URI if that is set, and otherwise against `shardgate dev`.
SUITES := test-pymongo test-node test-mongosh test-apps test-django test-tools
CLUSTER := $(if $(MONGODB_URI),,debug-build)
ON_CLUSTER := python3 integration/run.py
WITH_NODE := PATH="$(CACHE)/node/bin:$(CACHE)/mongosh/node_modules/.bin:$$PATH"
PYTEST := $(ON_CLUSTER) $(PYTHON) -m pytest -q
NODE_TEST := $(ON_CLUSTER) node --test --test-isolation=none --test-timeout=180000 --test-reporter=spec
NODE_PACKAGES := integration/node/node_modules/.package-lock.json

.PHONY: demo bench bench-wide bench-backup bench-spreading bench-growth bench-constraints differential lint test test-rust test-page $(SUITES) conformance debug-build
.PHONY: fuzz simulate chaos test-long test-package test-srv test-upgrade test-versions mongod mongo-tools mongosh node python
.NOTPARALLEL:

# A release would take several times as long to build.
demo: debug-build
	$(WITH_MONGOD) target/debug/shardgate dev --demo $(ARGS)

# Needs haproxy. ARGS may be `--only reads --chart docs/performance.svg`, and then it doesn't spread.
bench: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load compare $(ARGS); compared=$$?; \
	$(if $(ARGS),,$(WITH_MONGOD) target/release/shardgate-load spreading &&) exit $$compared

# ARGS may be `--only large`.
bench-spreading: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load spreading $(ARGS)

# Needs openssl. ARGS may be `--setup open --only lookup`.
bench-wide: mongod python
	cargo build --release
	PYTHONPATH=integration $(PYTHON) -m bench $(ARGS)

# ARGS may be `--documents 5000000 --rounds 1`.
bench-backup: mongod python mongo-tools
	cargo build --release
	PATH="$(CACHE)/mongo-tools/bin:$$PATH" PYTHONPATH=integration $(PYTHON) -m bench.backups $(ARGS)

bench-growth: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load growth

bench-constraints: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load constraints

# Of each family. SHARDGATE_SEED picks other schedules.
simulate:
	SHARDGATE_SCHEDULES=10000 cargo test --lib sim::tests::schedules -- --nocapture

# The properties of frames, commands, logins and tokens. PROPTEST_RNG_SEED picks other cases.
fuzz:
	PROPTEST_CASES=1000000 cargo test --lib -- damaged no_altered_proof

# ARGS may be `--seconds 120 --seed 7`, and on a slow machine `--rest 2`.
chaos: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load chaos $(ARGS)

# SHARDGATE_SEED picks other layouts.
differential: mongod
	$(WITH_MONGOD) SHARDGATE_CASES=100000 cargo test --test integration as_one_replica_set -- --nocapture

lint: python
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	cd integration && $(PYTHON) -m ruff format --check && $(PYTHON) -m ruff check && $(PYTHON) -m mypy

# The suites share one cluster, run by the binary that `cargo test` built.
test: test-rust
	$(ON_CLUSTER) $(MAKE) --no-print-directory --keep-going $(SUITES) test-page

test-rust: mongod
	$(WITH_MONGOD) cargo test --workspace

test-long: mongod
	$(WITH_MONGOD) cargo test --workspace --test integration -- --ignored --skip upgrade

# ARGS may be `--debug`.
test-package: mongod
	$(WITH_MONGOD) packaging/test.sh $(ARGS)

test-upgrade: mongod $(RELEASED)/shardgate
	$(WITH_MONGOD) RELEASED_SHARDGATE="$(RELEASED)/shardgate" cargo test --workspace --test integration upgrade -- --ignored

# It is built in this checkout's `target`, which has most of its dependencies already.
$(RELEASED)/shardgate:
	mkdir -p "$(RELEASED)/source"
	git archive $(RELEASE) | tar -x -C "$(RELEASED)/source"
	cargo build --workspace --bin shardgate --features hooks --manifest-path "$(RELEASED)/source/Cargo.toml" --target-dir target
	mv target/debug/shardgate "$@"

# Tries every version, and fails if one did. Tests of mixed clusters take their other shard from
# OTHER_MONGO_BIN. ARGS may name tests.
VERSIONS := 6.0 7.0 8.0 8.3
test-versions:
	@$(INSTALL) $(addprefix mongodb-,$(sort $(VERSIONS) 6.0 8.3))
	@failed=; for version in $(VERSIONS); do \
		echo "Testing on mongod $$version"; \
		if [ $$version = 6.0 ]; then other=8.3; else other=6.0; fi; \
		MONGO_BIN="$(CACHE)/mongodb-$$version/bin" OTHER_MONGO_BIN="$(CACHE)/mongodb-$$other/bin" \
			cargo test --test integration -- --include-ignored --skip failures::upgrade $(ARGS) || failed="$$failed $$version"; \
	done; \
	if [ -n "$$failed" ]; then echo "Failed on mongod$$failed"; exit 1; fi

test-pymongo: python $(CLUSTER)
	$(PYTEST) integration/python/driver

test-node: $(NODE_PACKAGES) $(CLUSTER)
	$(WITH_NODE) $(NODE_TEST) 'integration/node/driver/*.test.js'

test-mongosh: python node mongosh $(CLUSTER)
	$(WITH_NODE) $(PYTEST) integration/mongosh

test-apps: $(NODE_PACKAGES) $(CLUSTER)
	$(WITH_NODE) $(NODE_TEST) 'integration/node/apps/*.test.js'

test-django: python $(CLUSTER)
	$(PYTEST) integration/python/webshop

# Needs Chromium, on the PATH or in CHROMIUM. It starts a cluster of its own.
test-page: python $(CLUSTER)
	$(PYTHON) -m pytest -q integration/page

# Needs unshare, ip and mount, and a kernel that lets users make namespaces.
test-srv: python debug-build
	unshare --user --map-root-user --mount --net $(PYTHON) -m pytest -q integration/srv

test-tools: python mongo-tools $(CLUSTER)
	PATH="$(CACHE)/mongo-tools/bin:$$PATH" $(PYTEST) integration/python/tools

# PyMongo's own tests, against those that pass on mongos. ARGS may name groups, such as `crud`.
conformance: python mongod $(CLUSTER)
	PYTHONPATH=integration $(ON_CLUSTER) --test-commands --two-proxies $(PYTHON) -m conformance $(ARGS)

debug-build: mongod
	cargo build

$(NODE_PACKAGES): integration/node/package-lock.json | node
	$(WITH_NODE) npm ci --prefix integration/node

mongod:
	@$(INSTALL) mongodb

mongo-tools mongosh node python:
	@$(INSTALL) $@
