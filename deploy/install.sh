#!/bin/sh
# Install fedmq from the wheelhouse that holds this script, with no internet.
# Usage: sudo sh wheelhouse/install.sh [FOLDER]
set -eu
folder=$(realpath -m "${1:-/opt/fedmq}")
cd "$(dirname "$0")"
umask 022  # The service's user must be able to read it.

# A fresh system may lack python3-venv and its pip, so pip runs from its own wheel.
python3 -m venv --without-pip "$folder"
pip=$(ls pip-*.whl | sort -V | tail -n 1)/pip
set -- "$folder/bin/python" "$pip" --isolated install --quiet --no-index --no-deps --find-links .
"$@" --requirement requirements.txt
"$@" --force-reinstall "$(ls -t fedmq-*.whl | head -n 1)"
"$folder/bin/fedmq" --version
