/* What PTX says of itself and its kernels. It is not compiled, so its registers are unknown.
 * Source: the PTX ISA, "Directives". */
#include "card.h"

Code vg_describe_ptx(const char *text) {
  Code code = {.is_ptx = true, .size = strlen(text)};
  const char *version = strstr(text, ".version"), *target = strstr(text, ".target");
  int major, minor;
  char suffix = 0;
  if (!version || !target || sscanf(version, ".version %d.%d", &major, &minor) != 2) return code;
  sscanf(target, ".target sm_%d%c", &code.architecture, &suffix);
  code.suffix = suffix == 'a' || suffix == 'f' ? suffix : 0;
  code.ptx_version = 10 * major + minor;
  return code;
}

static const char *entry_of(const char *text, const char *kernel) {
  size_t length = strlen(kernel);
  for (const char *at = text; (at = strstr(at, ".entry "));) {
    at += strlen(".entry ");
    if (!strncmp(at, kernel, length) && strchr("( \n", at[length])) return at;
  }
  return NULL;
}

/* A directive such as `.maxntid 128, 1, 1`, whose last numbers may be left out. */
static Shape shape_after(const char *head, const char *directive) {
  const char *found = strstr(head, directive);
  if (!found) return (Shape){0};
  Shape shape = {1, 1, 1};
  sscanf(found + strlen(directive), "%u ,%u ,%u", &shape.x, &shape.y, &shape.z);
  return shape;
}

/* nvcc declares each array as `.shared .align 4 .b8 name[4000];` in the kernel that uses it. */
static int shared_memory_in(const char *body) {
  int total = 0;
  for (const char *at = body; (at = strstr(at, ".shared .align")); at++) {
    int bits, count = 1;
    if (sscanf(at, ".shared .align %*d .%*c%d %*[^[;][%d", &bits, &count) >= 1)
      total += bits / 8 * count;
  }
  return total;
}

bool vg_demands_in_ptx(const Code *code, const char *kernel, Demands *demands) {
  const char *entry = entry_of(code->bytes, kernel);
  if (!entry) return false;
  const char *next = strstr(entry, ".entry ");
  char *head = strndup(entry, strcspn(entry, "{"));
  char *body = strndup(entry, next ? (size_t)(next - entry) : strlen(entry));
  *demands = (Demands){
      .shared_memory = shared_memory_in(body),
      .most_threads = volume(shape_after(head, ".maxntid")),
      .block = shape_after(head, ".reqntid"),
      .cluster = shape_after(head, ".reqnctapercluster"),
  };
  free(head);
  free(body);
  return true;
}
