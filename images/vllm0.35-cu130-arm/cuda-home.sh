#!/bin/sh
# cuda-home.sh FOLDER LIBRARY...
# Makes /opt/cuda from the folder that has nvcc, and from libraries that wheels install later. As it
# comes, the toolkit compiles but cannot link: it has no lib64, no unversioned names and no libcuda.
set -eu
toolkit=$1
shift
mkdir -p /opt/cuda/lib64/stubs "$toolkit"
cd /opt/cuda
own=$(echo "$toolkit"/targets/*-linux) # x86_64-linux or sbsa-linux
if [ -d "$own" ]; then # It is conda-forge's, whose nvcc looks for all its parts in there.
  ln -sfn ../../nvvm "$own/nvvm"
  ln -s "$own"/lib/*.a lib64/
  # glibc 2.41 and 2.42 declare these too, and otherwise than NVIDIA's headers do.
  mkdir -p "$own/include/bits"
  cat >"$own/include/bits/mathcalls.h" <<'HEADER'
#ifdef __CUDACC__
#undef __MATHCALL_VEC
#define __MATHCALL_VEC __MATHCALL
#define sinpi glibc_sinpi
#define cospi glibc_cospi
#define rsqrt glibc_rsqrt
#endif
#include_next <bits/mathcalls.h>
#undef sinpi
#undef cospi
#undef rsqrt
HEADER
else
  own=$toolkit
  ln -s /opt/cuda/lib64 "$toolkit/lib64" # nvcc itself looks beside its real place.
fi
ln -s "$toolkit/bin" "$own/include" "$toolkit/nvvm" .
for library; do
  ln -sf "$library" "lib64/$(basename "$library" | sed 's/\.so\..*/.so/')"
done

# -lcuda must record a need for the real driver. No file here has its name, libcuda.so.1, so none
# can be loaded in its place. The object keeps --as-needed from dropping the need.
cd lib64/stubs
echo 'int cuInit(void) { return 34; }' | gcc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o driver.so -
printf '.globl cuInit\n.section .note.GNU-stack\n' | gcc -x assembler -c -o need-driver.o -
echo "INPUT($PWD/need-driver.o $PWD/driver.so)" >libcuda.so
