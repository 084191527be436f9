# Needs Rust, make, a C compiler and Python 3; everything else is installed into CACHE on first use.
# Set MONGO_BIN to a folder that holds mongod to use your own.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shardgate
INSTALL := python3 integration/setup/install.py
PYTHON := "$(CACHE)/python/bin/python"
WITH_MONGOD := MONGO_BIN="$(or $(MONGO_BIN),$(CACHE)/mongodb-8.0/bin)"

.PHONY: demo bench lint test test-rust mongod python
.NOTPARALLEL:

demo: mongod
	cargo build --release
	$(WITH_MONGOD) target/release/shardgate dev --demo $(ARGS)

bench: mongod
	cargo build --release --workspace
	$(WITH_MONGOD) target/release/shardgate-load all

lint: python
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	cd integration && $(PYTHON) -m ruff format --check && $(PYTHON) -m ruff check && $(PYTHON) -m mypy

test: test-rust

test-rust: mongod
	$(WITH_MONGOD) cargo test --workspace

mongod:
	@$(INSTALL) mongodb

python:
	@$(INSTALL) python
