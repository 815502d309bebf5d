/* Messages between the processes of several cards. Each is a file beside the log, so a sender
 * never waits, and a message of zeros takes no room. */
#include "card.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

Communicator *vg_join(const char *name, int rank, int size) {
  if (rank < 0 || rank >= size || size > CARD_COUNT) return NULL;
  Communicator *own = malloc(sizeof *own);
  *own = (Communicator){.size = size, .rank = rank, .device = vg_current_device()};
  snprintf(own->name, sizeof own->name, "%s", name);
  return own;
}

static void name_message(char path[PATH_MAX], const Communicator *own, int from, int to,
                         uint64_t number) {
  snprintf(path, PATH_MAX, "%s/%s-%d-%d-%lu", vg_log_folder(), own->name, from, to, number);
}

static void lose_message(void) {
  vg_fault =
      vg_unimplemented(NULL, "a message between cards on this machine (%s)", strerror(errno));
}

static bool transfer_all(int file, char *bytes, size_t size, bool writes) {
  for (ssize_t count; size; bytes += count, size -= count)
    if ((count = writes ? write(file, bytes, size) : read(file, bytes, size)) <= 0) return false;
  return true;
}

void vg_send(Communicator *own, int peer, const void *bytes, size_t size) {
  char path[PATH_MAX], draft[PATH_MAX + 8];
  name_message(path, own, own->rank, peer, own->sent[peer]++);
  snprintf(draft, sizeof draft, "%s.part", path);
  int file = open(draft, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  bool is_written =
      file >= 0 && (vg_is_zero(bytes, size, 0) || transfer_all(file, (char *)bytes, size, true));
  if (!is_written || rename(draft, path)) lose_message();
  close(file);
}

bool vg_receive(Communicator *own, int peer, void *bytes, size_t size) {
  enum { LONGEST_NAP = 2000 }; /* microseconds */
  char path[PATH_MAX];
  name_message(path, own, peer, own->rank, own->received[peer]++);
  int file;
  for (int nap = 20; (file = open(path, O_RDONLY | O_CLOEXEC)) < 0;
       nap += nap < LONGEST_NAP ? nap / 4 : 0) {
    if (errno != ENOENT) return lose_message(), false;
    usleep(nap);
  }
  off_t length = lseek(file, 0, SEEK_END);
  lseek(file, 0, SEEK_SET);
  if (length && (size_t)length != size)
    vg_raise_fault(LAUNCH_FAILED, "a collective", "the cards disagree about its size");
  else if (length && !transfer_all(file, bytes, size, false))
    lose_message();
  close(file);
  unlink(path);
  return length;
}
