#!/usr/bin/env bash
# Builds Windows' CPython under wine, with the libraries that the tests need. For x86_64 Linux.
# Usage: wine_setup.sh FOLDER. FOLDER/python then runs it, and FOLDER/stop ends its processes.
set -euo pipefail
folder=$(realpath -m "$1")
version=3.11
# Later builds of cryptography need a system library that wine 8 lacks. pip judges markers by the
# machine that it runs on, so colorama, which pytest needs on Windows, is named too.
packages=(requests websocket-client pynacl typing-extensions websockets "cryptography<43"
    pytest pytest-xdist responses colorama flask prometheus-client rfc8785)

for tool in wine micromamba; do
    command -v "$tool" >/dev/null || { echo "This needs $tool on the PATH." >&2; exit 1; }
done
rm -rf "$folder"
mkdir -p "$folder"

CONDA_OVERRIDE_WIN=10 micromamba create -q -y -r "$folder/mamba" -p "$folder/cpython" \
    --platform win-64 --override-channels -c conda-forge "python=$version"
# micromamba puts pure packages in POSIX places, and lib/ would hide Lib/ from wine.
rm -rf "$folder"/cpython/{lib,bin} "$folder/mamba"

python3 -m pip -qq install --no-warn-conflicts --only-binary :all: \
    --platform win_amd64 --python-version "$version" \
    --target "$folder/cpython/Lib/site-packages" "${packages[@]}"

cat >"$folder/settings" <<END
export WINEPREFIX='$folder/prefix' WINEARCH=win64 WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe='
export WINEPATH='Z:$folder/cpython;Z:$folder/cpython/Library/bin'
unset DISPLAY
END
(
    . "$folder/settings"
    wine wineboot --init
    wine winecfg -v win10
    wineserver -w
) </dev/null >/dev/null 2>&1

# Usage: write_script NAME COMMAND
write_script() {
    printf '#!/bin/sh\n. "%s/settings"\n%s\n' "$folder" "$2" >"$folder/$1"
    chmod +x "$folder/$1"
}
write_script stop 'wineserver -k'
# Under wine, Python starts only if its standard streams are pipes or terminals, and not files.
write_script python "exec wine \"$folder/cpython/python.exe\" \"\$@\""
