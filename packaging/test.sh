#!/usr/bin/env bash
# Installs the last commit from git and from its package, and runs each binary outside the checkout.
# Arguments go to `cargo install`; --debug is quicker.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR="$checkout/target/install"
cd "$scratch"

git clone --quiet "$checkout" clone
cargo install --locked --root from-git --git "file://$scratch/clone" "$@" shardgate
cargo package --locked --no-verify --manifest-path clone/Cargo.toml --package shardgate --target-dir packed
tar -xzf packed/package/shardgate-*.crate
cargo install --locked --root from-package --path shardgate-* "$@"
ls shardgate-*/{LICENSE,packaging/{shardgate.service,Dockerfile,kubernetes.yaml},config/{shardgate.toml,grafana.json}}
rm -rf clone shardgate-*

for root in from-git from-package; do
    "$root/bin/shardgate" completions bash | bash -n
    "$root/bin/shardgate" dev --exit
done
