#!/bin/sh
# Collect all that a 64-bit Pi needs to install fedmq with no internet. Needs pip and uv.
# Usage: deploy/wheelhouse.sh [FOLDER [PYTHON_VERSION]]    Bookworm has 3.11, Trixie 3.13.
set -eu
project=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$project/deploy/wheelhouse}
python=${2:-3.11}
glibc=36  # Bookworm's, 2.36.

mkdir -p "$folder"
cd "$folder"
rm -f fedmq-*.whl
python3 -m pip wheel --quiet --no-deps "$project"

# uv resolves, because `pip download --platform` evaluates markers for the machine it runs on.
cp "$project/constraints-pi.txt" "$project/deploy/install.sh" .
echo ./fedmq-*.whl | uv pip compile --quiet - --constraint constraints-pi.txt \
    --python-platform "aarch64-manylinux_2_$glibc" --python-version "$python" \
    --only-binary :all: --no-emit-package fedmq --no-header --no-annotate \
    --output-file requirements.txt
if grep -iE '^(nvidia|cuda|triton)' requirements.txt; then
    echo "These CUDA packages resolved; correct constraints-pi.txt." >&2
    exit 1
fi

# shellcheck disable=SC2046
python3 -m pip download --quiet --no-deps --only-binary :all: --python-version "$python" \
    --platform manylinux2014_aarch64 $(seq -f '--platform manylinux_2_%g_aarch64' 17 $glibc) \
    --requirement requirements.txt pip
echo "$folder holds $(find . -name '*.whl' | wc -l) wheels, $(du -sh . | cut -f1)."
