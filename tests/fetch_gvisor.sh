#!/usr/bin/env bash
# Unpacks Debian 13's gVisor into the given folder. It runs on Debian 12 too, whose own is too old.
set -euo pipefail
target=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial "$(dirname "$target")"
mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" > sources.list
apart=(-qq -o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$scratch/lists"
    -o Dir::Cache="$scratch" -o APT::Sandbox::User=root)
apt-get "${apart[@]}" update
apt-get "${apart[@]}" download runsc
dpkg-deb --extract runsc_*.deb "$target"
