#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing, through sudo unless run as root.
set -eu

if ! command -v apt-get >/dev/null; then
    echo "There is no apt here, so these packages or their likes are taken to be installed: $*" >&2
    exit
fi

missing=
for package; do
    dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing with apt:$missing" >&2
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
$sudo apt-get update -qq
# --no-remove: a package that conflicts with one of the user's is an error.
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove $missing
