/* Work on a stream, which is done at once or is kept in a graph.
 *
 * Machine code is never run. Python answers for the operator that launches it, see compute/, and
 * while that operator is called its launches are judged and nothing is done. What nobody answers
 * for is only launched, and the log says so.
 */
#include "card.h"

Status vg_fault;

static _Thread_local struct {
  int depth, deeds;
} answer;

/* After a reading the shapes of the operator's results are void, since it was given zeros. */
enum { HAD_WORK = 1, HAS_READ = 2, WAS_REFUSED = 4 };

void vg_begin_answer(void) {
  if (!answer.depth++) answer.deeds = 0;
}

int vg_end_answer(void) {
  answer.depth--;
  return answer.deeds;
}

bool vg_is_answered(void) { return answer.depth; }
void vg_note_reading(void) { answer.deeds |= HAS_READ; }
void vg_note_refusal(void) { answer.deeds |= WAS_REFUSED; }

/* As on a real card, a fault of this work is reported by the calls that come after it. */
Status vg_submit(Stream *stream, Work *work, const void *details, size_t size) {
  if (vg_fault) return vg_fault;
  answer.deeds |= HAD_WORK;
  if (!vg_is_answered() && !vg_captures(stream, work, details, size)) work((void *)details);
  return SUCCESS;
}

static void do_nothing(void *details) {}

Status vg_only_launch(Stream *stream, const char *name) {
  static const char *last;
  if (!vg_is_answered() && name != last) vg_log_work("only_launched", last = name);
  return vg_submit(stream, do_nothing, NULL, 0);
}

void vg_raise_fault(Status status, const char *kernel, const char *reason) {
  if (vg_fault) return;
  vg_fault = vg_refuse((Refusal){.rule = "fault", .kernel = kernel, .is_launch = true}, status,
                       "%s", reason);
}
