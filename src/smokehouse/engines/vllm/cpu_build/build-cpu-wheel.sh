#!/bin/sh
# build-cpu-wheel.sh PYTHON SDIST SHA256 WHEEL
# Builds vLLM for x86-64 CPUs with no network. The locked build requirements, the patches and the
# CMake additions lie beside this script, and the downloads beside SDIST.
set -eu
python=$1 sdist=$2 sha256=$3 wheel=$4
here=$(dirname "$0")
echo "$sha256  $sdist" | sha256sum --check

"$python" -m venv --without-pip /build/venv
"$python" -m pip --python /build/venv/bin/python install --quiet --no-index --no-deps --no-compile \
  --only-binary :all: --find-links "$(dirname "$sdist")" --require-hashes -r "$here/requirements.txt"
mkdir /build/vllm /build/onednn
cd /build/vllm
tar -xf "$sdist" --strip-components=1
for change in "$here"/patches/*; do
  [ ! -f "$change" ] || patch --strip=1 --fuzz=0 --forward --batch --input="$change"
done

# vLLM would clone oneDNN. It gets Debian's library, and the private headers of the same version.
ln -s /usr/src/onednn/src /build/onednn/src
cp "$here/onednn.cmake" /build/onednn/CMakeLists.txt
# Those headers tie vLLM to this very build of the library, so it travels in the wheel.
mkdir -p vllm/libs
library=/usr/lib/x86_64-linux-gnu/libdnnl.so
cp "$library" "vllm/libs/$(objdump -p "$library" | awk '$1 == "SONAME" {print $2}')"

# One compiler takes up to 3 GB.
jobs=$(awk -v cores="$(nproc)" '/^MemTotal/ {n = int($2 / 3e6); print n < 1 ? 1 : n < cores ? n : cores}' /proc/meminfo)
export PATH="/build/venv/bin:$PATH" MAX_JOBS="${MAX_JOBS:-$jobs}" SOURCE_DATE_EPOCH=315532800
export FETCHCONTENT_SOURCE_DIR_ONEDNN=/build/onednn
export CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$here/vllm.cmake ${CMAKE_ARGS:-}"
python -c 'from setuptools import build_meta; build_meta.build_wheel("/build/dist")'
install -D -m 644 /build/dist/*.whl "$wheel"
rm -rf /build
