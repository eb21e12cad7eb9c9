#!/usr/bin/env bash
# Builds a release archive for this machine's platform in target/dist, and prints its path.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked --quiet
swath="$PWD/target/release/swath"
name="swath-$("$swath" --version | cut -d' ' -f2)-$(rustc --print host-tuple)"
folder="target/dist/$name"
rm -rf "$folder"
mkdir -p "$folder/completions"

cp -R "$swath" README.md CHANGELOG.md LICENSE docs ops "$folder"
"$swath" schema >"$folder/swath.schema.json"
"$swath" completions bash >"$folder/completions/swath.bash"
"$swath" completions zsh >"$folder/completions/_swath"
"$swath" completions fish >"$folder/completions/swath.fish"

tar -C target/dist -czf "$folder.tar.gz" "$name"
rm -r "$folder"
(cd target/dist && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$folder.tar.gz"
