#!/bin/sh
# Everything that a report on a new device needs. It goes on after a failure, and then exits with 1.
#
#     tools/device_report.sh build/keepquant rocm [-m model.gguf]
program=${1:?the path of keepquant}
device=${2:?a device, such as rocm}
shift 2
[ $# -gt 0 ] || set -- -hf HuggingFaceTB/SmolLM2-135M-Instruct
status=0

section() {
    printf '\n$ %s\n' "$*"
    "$@" 2>&1 || { echo "FAILED with status $?"; status=1; }
}

section uname -srm
[ -r "${ROCM_PATH:-/opt/rocm}/.info/version" ] && section cat "${ROCM_PATH:-/opt/rocm}/.info/version"
section "$program" --version
section "$program" devices
section "$program" selftest --device "$device"
section "$program" battery --device "$device" --against cpu "$@"
section "$program" bench --device "$device" -p 512 -n 128 "$@"
section "$program" bench --device "$device" -p 512 -n 1 --timeline "$@"
section "$program" bench --device "$device" --kernels --type Q4_K,Q6_K,Q8_0,IQ4_XS,IQ3_XXS
echo
[ $status = 0 ] && echo "Every part passed." || echo "Some parts FAILED."
exit $status
