/* Streams, events and graphs. Work is done at once, so there is never anything to wait for.
 *
 * A kernel is judged when it is captured. A graph does its work in the order of capture.
 */
#include "card.h"

enum { NOT_CAPTURING, CAPTURING, INVALIDATED };

typedef struct {
  Work *work;
  void *details;
} Node;

struct Graph {
  int state;
  LIST(Node) nodes;
};

struct Stream {
  int priority;
  Graph *capture; /* the last that it took part in */
};

struct Event {
  Graph *capture;
};

/* 0, 1 and 2 stand for the default streams. */
static bool is_default(const Stream *stream) { return (uintptr_t)stream <= 2; }

static Graph *capture_of(const Stream *stream) {
  if (is_default(stream) || !stream->capture || !stream->capture->state) return NULL;
  return stream->capture;
}

bool vg_captures(Stream *stream, Work *work, const void *details, size_t size) {
  Graph *capture = capture_of(stream);
  if (capture)
    APPEND(capture->nodes, (Node){work, size ? memcpy(malloc(size), details, size) : NULL});
  return capture;
}

bool vg_is_capturing(Stream *stream) { return capture_of(stream); }

Status vg_cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
  *stream = calloc(1, sizeof **stream);
  (*stream)->priority = priority;
  return SUCCESS;
}

Status vg_cuStreamCreate(Stream **stream, unsigned flags) {
  return vg_cuStreamCreateWithPriority(stream, flags, 0);
}

Status vg_cuStreamDestroy_v2(Stream *stream) {
  if (is_default(stream)) return INVALID_HANDLE;
  free(stream);
  return SUCCESS;
}

Status vg_cuStreamGetPriority(Stream *stream, int *priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return SUCCESS;
}

Status vg_cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return SUCCESS;
}

/* Source: the Programming Guide, "Prohibited and Unhandled Operations" under stream capture. */
static Status wait_for(Graph *capture) {
  if (!capture || !capture->state) return vg_fault;
  capture->state = INVALIDATED;
  return vg_refuse((Refusal){.rule = "capture"}, CAPTURE_UNSUPPORTED,
                   "the host waited for work that was being captured into a CUDA graph");
}

static _Thread_local Stream *begun_here;

Stream *vg_capturing_stream(void) { return begun_here; }

Status vg_cuStreamSynchronize(Stream *stream) { return wait_for(capture_of(stream)); }
Status vg_cuStreamQuery(Stream *) SAME_AS(vg_cuStreamSynchronize);

Status vg_cuCtxSynchronize(void) { return wait_for(capture_of(begun_here)); }
Status vg_cuCtxSynchronize_v2(void *context) { return vg_cuCtxSynchronize(); }

static void call_host(void *details) {
  const Node *call = details;
  call->work(call->details);
}

Status vg_cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  return vg_submit(stream, call_host, &(Node){function, argument}, sizeof(Node));
}

Status vg_cuEventCreate(Event **event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return SUCCESS;
}

Status vg_cuEventDestroy_v2(Event *event) {
  free(event);
  return SUCCESS;
}

Status vg_cuEventRecord(Event *event, Stream *stream) {
  event->capture = capture_of(stream);
  return SUCCESS;
}

Status vg_cuEventSynchronize(Event *event) { return vg_fault; }
Status vg_cuEventQuery(Event *) SAME_AS(vg_cuEventSynchronize);

/* A stream that waits for a captured event joins the capture. */
Status vg_cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  if (!is_default(stream) && event->capture && event->capture->state)
    stream->capture = event->capture;
  return SUCCESS;
}

/* Autotuners repeat a kernel until some time has passed, so a long time makes them brief. */
Status vg_cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = 50;
  return SUCCESS;
}
Status vg_cuEventElapsedTime_v2(float *, Event *, Event *) SAME_AS(vg_cuEventElapsedTime);

Status vg_cuStreamBeginCapture_v2(Stream *stream, int mode) {
  if (is_default(stream)) return vg_unimplemented(CALLER, "capturing a default stream");
  if (capture_of(stream)) return ILLEGAL_STATE;
  begun_here = stream;
  stream->capture = calloc(1, sizeof(Graph));
  stream->capture->state = CAPTURING;
  return SUCCESS;
}

Status vg_cuStreamEndCapture(Stream *stream, Graph **graph) {
  Graph *capture = capture_of(stream);
  if (!capture) return ILLEGAL_STATE;
  *graph = capture->state == CAPTURING ? capture : NULL;
  capture->state = NOT_CAPTURING;
  begun_here = NULL;
  return *graph ? SUCCESS : CAPTURE_INVALIDATED;
}

Status vg_cuThreadExchangeStreamCaptureMode(int *mode) {
  static _Thread_local int current;
  int previous = current;
  current = *mode;
  *mode = previous;
  return SUCCESS;
}

Status vg_cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, Graph **graph,
                                    void **nodes, void **edges, size_t *node_count) {
  Graph *capture = capture_of(stream);
  *status = capture ? capture->state : NOT_CAPTURING;
  if (id) *id = (uintptr_t)capture;
  if (graph) *graph = capture;
  if (nodes) *nodes = NULL;
  if (edges) *edges = NULL;
  if (node_count) *node_count = 0;
  return SUCCESS;
}

Status vg_cuStreamIsCapturing(Stream *stream, int *status) {
  return vg_cuStreamGetCaptureInfo_v3(stream, status, NULL, NULL, NULL, NULL, NULL);
}

Status vg_cuGraphGetNodes(Graph *graph, void **nodes, size_t *count) {
  if (nodes) return vg_unimplemented(CALLER, "listing a graph's nodes");
  *count = graph->nodes.count;
  return SUCCESS;
}

Status vg_cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph, unsigned long long flags) {
  *runnable = graph;
  return SUCCESS;
}

static void replay(void *details) {
  const Graph *graph = *(Graph **)details;
  for (size_t i = 0; i < graph->nodes.count && !vg_fault; i++)
    graph->nodes.items[i].work(graph->nodes.items[i].details);
}

Status vg_cuGraphLaunch(Graph *graph, Stream *stream) {
  vg_count_launch();
  return vg_submit(stream, replay, &graph, sizeof graph);
}
