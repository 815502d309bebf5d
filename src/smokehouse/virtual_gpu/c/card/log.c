/* The card's log, which log.py reads: a folder with a file of events and a count of launches.
 * Every process of a check appends to the same one. */
#include "card.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <unistd.h>

static uint64_t *launches;

const char *vg_log_folder(void) { return getenv("SMOKEHOUSE_CARD_LOG"); }

static int open_in_log(const char *name, int flags) {
  const char *folder = vg_log_folder();
  if (!folder) return -1;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, flags | O_CLOEXEC);
  if (file < 0) { /* A refusal that went unrecorded could turn into a pass. */
    perror("smokehouse: the virtual card cannot write its log");
    abort();
  }
  return file;
}

/* One write, so that the lines of several processes do not mix. */
static __attribute__((format(printf, 1, 2))) void append(const char *format, ...) {
  int file = open_in_log("events", O_WRONLY | O_APPEND);
  if (file < 0) return;
  char *line;
  va_list values;
  va_start(values, format);
  int length = vasprintf(&line, format, values);
  va_end(values);
  if (length < 0 || write(file, line, length) != length) abort();
  free(line);
  close(file);
}

const char *vg_library_at(const void *address) {
  Dl_info found;
  return dladdr(address, &found) ? found.dli_fname : "";
}

void vg_log_kernel(const char *library, const char *name) {
  append("kernel\t%s\t%s\n", library, name);
}

void vg_log_work(const char *how, const char *name) { append("%s\t%s\n", how, name); }

bool vg_is_warming_up(void) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/warming-up", vg_log_folder() ?: "");
  return !access(path, F_OK);
}

/* A forked child may have been given a log of its own. */
static void forget_count(void) { launches = NULL; }

static __attribute__((constructor)) void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_count);
}

static bool has_counter(void) {
  if (launches) return true;
  int file = open_in_log("launches", O_RDWR);
  if (file < 0) return false;
  launches = mmap(NULL, sizeof *launches, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return true;
}

void vg_count_launch(void) {
  if (has_counter()) __atomic_fetch_add(launches, 1, __ATOMIC_RELAXED);
}

void vg_log_refusal(Refusal refusal, const char *error, const char *reason) {
  vg_note_refusal();
  append("refused\t%s\t%s\t%s\t%s\t%s\t%s\n", refusal.is_launch ? "launch" : "call", refusal.rule,
         refusal.library ? refusal.library : "", refusal.kernel ? refusal.kernel : "", error,
         reason);
}

Status vg_refuse(Refusal refusal, Status status, const char *format, ...) {
  char reason[1000];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  vg_log_refusal(refusal, vg_error(status)->text, reason);
  return status;
}

Status vg_unimplemented(const void *caller, const char *format, ...) {
  char call[200];
  va_list values;
  va_start(values, format);
  vsnprintf(call, sizeof call, format, values);
  va_end(values);
  append("unimplemented\t%s\t%s\n", vg_library_at(caller), call);
  return NOT_SUPPORTED;
}

/* Each function that a generated library has no code for comes here, with its library's error. */
int vg_stub(const char *name, int error) {
  vg_unimplemented(CALLER, "%s", name);
  return error;
}
