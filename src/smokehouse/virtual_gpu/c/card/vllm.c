/* The one thing that the card knows of vLLM. */
#include "card.h"

/* This Triton kernel has a block for each request, and writes how many tokens the step gave it.
 * Zero would leave every request unfinished for ever, so each gets one. That is wrong for a
 * prompt with chunks still to come, so the log says that a number was invented. */
void vg_count_sampled_tokens(const char *kernel, size_t requests, void **arguments) {
  if (strcmp(kernel, "_get_num_sampled_and_rejected_kernel")) return;
  static bool is_logged;
  if (!is_logged) vg_log_invention(kernel);
  is_logged = true;
  vg_fill(*(void **)arguments[0], requests, &(int32_t){1}, sizeof(int32_t));
}
