// Compiled once for each kind of code, under another NAME each time, and linked into one program.
#include <cstdio>

#define TEXT(name) #name
#define QUOTED(name) TEXT(name)

__global__ void NAME() {}

extern void (*units[])();
extern int unit_count;

static void launch() {
  NAME<<<1, 1>>>();
  printf("%s\t%s\n", QUOTED(NAME), cudaGetErrorName(cudaGetLastError()));
}

static const bool is_listed = (units[unit_count++] = launch);
