/* A crash inside the card is the card's fault, so the log must tell it from the program's own. */
#include "card.h"

#include <execinfo.h>
#include <signal.h>

static void report_crash(int number) {
  void *frames[64];
  int count = backtrace(frames, COUNT(frames));
  const char *ours = vg_library_at(frames[0]);
  for (int i = 1; i < count; i++)
    if (!strcmp(vg_library_at(frames[i]), ours)) {
      vg_unimplemented(NULL, "a call that made it crash");
      break;
    }
  signal(number, SIG_DFL);
  raise(number);
}

/* Python's faulthandler comes later, and passes the signal on when it has printed its stack. */
static __attribute__((constructor)) void watch_for_crashes(void) {
  signal(SIGSEGV, report_crash);
  signal(SIGBUS, report_crash);
}
