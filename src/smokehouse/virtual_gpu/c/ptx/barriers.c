/* Barriers: a block's numbered ones, a cluster's, and the mbarriers that lie in shared memory. */
#include "decoder.h"

void release_if_complete(Barrier *barrier, unsigned live_warps) {
  if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : live_warps))
    return;
  *barrier = (Barrier){.generation = barrier->generation + 1,
                       .last_votes = barrier->votes, .last_voters = barrier->voters};
}

static Barrier *numbered_barrier(Warp *warp, const Instruction *in, Lanes lanes) {
  return &warp->block
              ->barriers[warp->rows[in->a][__builtin_ctz(lanes)] % COUNT(warp->block->barriers)];
}

enum { ONLY_ARRIVES, WAITS, VOTES };

static Next arrive(Warp *warp, const Instruction *in, Lanes lanes) {
  Barrier *barrier = numbered_barrier(warp, in, lanes);
  if (in->mode != ONLY_ARRIVES) warp->barrier = barrier, warp->generation = barrier->generation;
  if (in->mode == VOTES) {
    barrier->votes += __builtin_popcount(lanes & lanes_where(warp->rows[in->c]));
    barrier->voters += __builtin_popcount(lanes);
  }
  barrier->expected = warp->rows[in->b][__builtin_ctz(lanes)] / WARP;
  barrier->arrived++;
  release_if_complete(barrier, warp->block->live_warps);
  return YIELD;
}

static Next read_votes(Warp *warp, const Instruction *in, Lanes lanes) {
  const Barrier *barrier = numbered_barrier(warp, in, lanes);
  unsigned votes = barrier->last_votes;
  uint32_t results[] = {votes, -(votes == barrier->last_voters), -(votes != 0)};
  FOR_LANES(lane, lanes) warp->rows[in->d][lane] = results[in->mode];
  return GO_ON;
}

static Next arrive_in_cluster(Warp *warp, const Instruction *in, Lanes lanes) {
  Cluster *cluster = warp->block->cluster;
  warp->cluster_generation = cluster->barrier.generation;
  cluster->barrier.arrived++;
  release_if_complete(&cluster->barrier, cluster->live_warps);
  return GO_ON;
}

static Next wait_for_cluster(Warp *warp, const Instruction *in, Lanes lanes) {
  warp->barrier = &warp->block->cluster->barrier;
  warp->generation = warp->cluster_generation;
  return YIELD;
}

static Next meet(Warp *warp, const Instruction *in, Lanes lanes) { return GO_ON; }

DECODER(decode_barrier, "bar barrier") {
  ignore("cta aligned release acquire relaxed");
  if (take("warp") && take("sync")) {
    emit(meet)->needs_whole_warp = true;
    return;
  }
  if (take("cluster")) {
    emit(take_one_of("arrive wait") ? wait_for_cluster : arrive_in_cluster)->needs_whole_warp =
        true;
    return;
  }
  int mode = take_one_of("arrive sync red"), votes = mode == VOTES;
  if (mode < 0) unsupported();
  Register number = source(OPERAND(votes), U32);
  Register threads = OPERANDS == 2 + 2 * votes ? source(OPERAND(1 + votes), U32) : 0;
  Register ayes = votes ? source(OPERAND(OPERANDS - 1), PRED) : 0;
  Instruction *in = emit(arrive);
  in->needs_whole_warp = true;
  in->mode = mode, in->a = number, in->b = threads, in->c = ayes;
  if (!votes) return;
  int kind = take_one_of("popc and or");
  if (kind < 0) unsupported();
  in = emit(read_votes);
  in->mode = kind, in->a = number, in->d = target(OPERAND(0), U32);
}

/* PTX leaves these 64 bits to the card. */
typedef struct {
  int64_t pending : 21, bytes : 22;
  uint64_t expected : 20, phase : 1;
} Mbarrier;

static Mbarrier *mbarrier_at(Warp *warp, const Instruction *in, uint32_t address) {
  return (Mbarrier *)locate(warp, in, 0, SHARED, address, sizeof(Mbarrier), sizeof(Mbarrier));
}

/* `bytes` are those that are now expected, or below zero those that have come. */
void signal_mbarrier(Warp *warp, const Instruction *in, uint32_t address, int arrivals, int bytes) {
  Mbarrier *barrier = mbarrier_at(warp, in, address);
  barrier->bytes += bytes;
  barrier->pending -= arrivals;
  run.vain_waits = 0;
  if (barrier->pending || barrier->bytes) return;
  barrier->phase ^= 1;
  barrier->pending = barrier->expected;
}

static Next start_mbarrier(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) {
    uint32_t count = warp->rows[in->b][lane];
    *mbarrier_at(warp, in, address_in(warp, in, lane)) =
        (Mbarrier){.pending = count, .expected = count};
  }
  return GO_ON;
}

/* The state that a thread gets to wait with is the phase in which it arrived. */
static Next arrive_at_mbarrier(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) {
    uint32_t address = address_in(warp, in, lane), phase = mbarrier_at(warp, in, address)->phase;
    signal_mbarrier(warp, in, address, warp->rows[in->b][lane], warp->rows[in->c][lane]);
    if (in->d) warp->rows[in->d][lane] = phase;
  }
  return YIELD;
}

static Next test_mbarrier(Warp *warp, const Instruction *in, Lanes lanes) {
  enum { HOPELESS = 1000000 };
  bool must_wait = false;
  FOR_LANES(lane, lanes) {
    bool is_over =
        mbarrier_at(warp, in, address_in(warp, in, lane))->phase != (warp->rows[in->b][lane] & 1);
    warp->rows[in->d][lane] = -is_over;
    must_wait |= !is_over;
  }
  if (must_wait && ++run.vain_waits > HOPELESS)
    stop(LACKING, in->line, "an mbarrier that never completes");
  return must_wait ? YIELD : GO_ON;
}

static Instruction *emit_for_mbarrier(Execute *execute, Operand address, Register b, Register c) {
  Instruction *in = emit(execute);
  set_address(in, address, SHARED);
  in->b = b, in->c = c;
  return in;
}

void emit_mbarrier_arrival(Operand address) {
  emit_for_mbarrier(arrive_at_mbarrier, address, constant(1, U32), 0);
}

DECODER(decode_mbarrier, "mbarrier") {
  take_space();
  ignore_ordering();
  if (take("inval")) return;
  if (take("init")) {
    emit_for_mbarrier(start_mbarrier, OPERAND(0), source(OPERAND(1), U32), 0);
  } else if (take("test_wait try_wait")) {
    ignore("parity");
    Register phase = source(OPERAND(2), U32);
    emit_for_mbarrier(test_mbarrier, OPERAND(1), phase, 0)->d = target(OPERAND(0), PRED);
  } else if (take("arrive")) {
    ignore("noComplete");
    Register one = constant(1, U32), given = OPERANDS > 2 ? source(OPERAND(2), U32) : one;
    bool expects = take("expect_tx");
    Instruction *in = emit_for_mbarrier(arrive_at_mbarrier, OPERAND(1), expects ? one : given,
                                        expects ? given : 0);
    in->d = target(OPERAND(0), U64);
  } else {
    Register bytes = source(OPERAND(1), U32);
    if (take_one_of("expect_tx complete_tx") == 1) bytes = compute("neg", U32, bytes, 0, 0);
    emit_for_mbarrier(arrive_at_mbarrier, OPERAND(0), 0, bytes);
  }
}
