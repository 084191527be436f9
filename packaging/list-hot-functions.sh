#!/bin/sh
# Prints the functions in which requests spend their time, the busiest first, for hot-functions.txt.
# Usage: list-hot-functions.sh FOLDER, where the release's two programs are. Needs perf, haproxy and MONGO_BIN.
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# It fails for a missed limit, which a profiler causes.
"$1/shardgate-load" compare --only reads,writes --rounds 1 --seconds 2 >&2 &
until proxy=$(pgrep -P $! -x shardgate); do
    kill -0 $!
    sleep 1
done
perf record --quiet --all-user --freq 15000 --pid "$proxy" --output "$scratch/samples"
wait

# A name's hash changes with each build. Without it, the names left out here stand for megabytes of generic code.
perf script --input "$scratch/samples" --fields comm,ip,sym,dso --no-demangle |
    awk '$1 ~ /^clients-/ && $NF ~ /\/shardgate\)$/ && $3 !~ /pin\.\.Pin|GenericShunt|serde|unknown/ {
        sub(/17h[0-9a-f]+E.*/, "17h*", $3); print $3 }' |
    sort | uniq -c | sort -rn | awk '$1 >= 5 { print $2 }'
