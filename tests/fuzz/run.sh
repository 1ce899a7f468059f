#!/bin/sh
# Fuzzes one parser:  sh tests/fuzz/run.sh BUILD NAME SECONDS
# BUILD has the target `fuzzers` built. The corpus grows in BUILD/corpus/NAME, and a failing input is saved beside it.
set -eu
corpus=$1/corpus/$2
mkdir -p "$corpus"
"$1/tests/property_$2" --seeds "$corpus"
exec "$1/tests/fuzz_$2" "$corpus" -artifact_prefix="$corpus-" -max_total_time="$3" -max_len=8192 -timeout=120 \
    -entropic_scale_per_exec_time=1 -print_final_stats=1
