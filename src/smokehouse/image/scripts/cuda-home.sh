#!/bin/sh
# cuda-home.sh FOLDER LIBRARY...
# Makes /opt/cuda from the folder that NVIDIA's wheels fill later. As the wheels install it, the
# toolkit compiles but cannot link: it has no lib64, no unversioned names and no libcuda.
set -eu
toolkit=$1
shift
mkdir -p /opt/cuda/lib64/stubs
cd /opt/cuda
ln -s "$toolkit/bin" "$toolkit/include" "$toolkit/nvvm" .
for library; do
  ln -s "$toolkit/lib/$library" "lib64/$(echo "$library" | sed 's/\.so\..*/.so/')"
done
# nvcc itself looks beside its real place.
mkdir -p "$toolkit"
ln -s /opt/cuda/lib64 "$toolkit/lib64"

# -lcuda must record a need for the real driver. No file here has its name, libcuda.so.1, so none
# can be loaded in its place. The object keeps --as-needed from dropping the need.
cd lib64/stubs
echo 'int cuInit(void) { return 34; }' | gcc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o driver.so -
printf '.globl cuInit\n.section .note.GNU-stack\n' | gcc -x assembler -c -o need-driver.o -
echo "INPUT($PWD/need-driver.o $PWD/driver.so)" >libcuda.so
