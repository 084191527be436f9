#!/bin/sh
# Prints the functions in which requests spend their time, the busiest first, for hot-functions.txt.
# Usage: list-hot-functions.sh FOLDER, where the release's two programs are. Needs perf, haproxy and MONGO_BIN.
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# It fails for a missed limit, which a profiler causes.
"$1/shardgate-load" compare --only reads,writes,transfers --rounds 1 --seconds 2 >&2 &
until proxy=$(pgrep -P $! -x shardgate); do
    kill -0 $!
    sleep 1
done
perf record --quiet --all-user --freq 15000 --pid "$proxy" --output "$scratch/samples"
wait

# A name's hash changes with each build. Without it, one name can stand for hundreds of copies of a generic function,
# so a name is listed only if it has enough samples for the size of all of them.
nm --print-size --radix d "$1/shardgate" >"$scratch/sizes"
perf script --input "$scratch/samples" --fields comm,ip,sym,dso --no-demangle | awk '
    function listed(name) { sub(/17h[0-9a-f]+E.*/, "17h*", name); return name }
    NR == FNR { bytes[listed($4)] += $2; copies[listed($4)]++; next }
    $1 ~ /^clients-/ && $NF ~ /\/shardgate\)$/ && $3 !~ /unknown/ { samples[listed($3)]++ }
    END { for (name in samples) if (samples[name] * (copies[name] > 8 ? 200 : 4000) >= bytes[name]) print samples[name], name }
' "$scratch/sizes" - | sort -rn | cut -d " " -f 2
