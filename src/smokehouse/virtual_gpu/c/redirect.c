/* Has the loader open our library wherever it has found one of NVIDIA's that we replace.
 *
 * A preloaded library would hide that a wheel cannot find the real one. This is an auditor, see
 * rtld-audit(7): the loader searches as it always does, and shows it each path before opening it.
 * It uses no C library, since a second copy of that would take thread-local room that torch needs.
 */
#include <stdint.h>

#include "replaced.h" /* Generated: pairs of a file's name or path, and our library's path. */

static const char *const REPLACED[][2] = {REPLACED_LIBRARIES{0, 0}};

static int is_same(const char *one, const char *other) {
  while (*one && *one == *other) one++, other++;
  return *one == *other;
}

static int exists(const char *path) {
  enum { IS_THERE = 0 };
#ifdef __aarch64__
  enum { FACCESSAT = 48, FROM_HERE = -100 };
  register long call __asm__("x8") = FACCESSAT, result __asm__("x0") = FROM_HERE;
  register long file __asm__("x1") = (long)path, mode __asm__("x2") = IS_THERE;
  __asm__ volatile("svc 0" : "+r"(result) : "r"(call), "r"(file), "r"(mode) : "memory");
#else
  enum { ACCESS = 21 };
  long result;
  __asm__ volatile("syscall"
                   : "=a"(result)
                   : "a"((long)ACCESS), "D"(path), "S"((long)IS_THERE)
                   : "rcx", "r11", "memory");
#endif
  return result == 0;
}

unsigned la_version(unsigned version) { return version; }

const char *la_objsearch(const char *path, uintptr_t *cookie, unsigned stage) {
  const char *name = path;
  for (const char *at = path; *at; at++)
    if (*at == '/') name = at + 1;
  if (name == path) return path; /* The search has yet to begin. */
  for (int i = 0; REPLACED[i][0]; i++) {
    int is_replaced = is_same(name, REPLACED[i][0]) || is_same(path, REPLACED[i][0]);
    if (is_replaced && exists(path)) return REPLACED[i][1];
  }
  return path;
}
