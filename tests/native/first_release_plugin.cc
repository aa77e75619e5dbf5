// A transport as the first release's header compiled it. It includes no header of ours, so it
// stands for plugins that are never rebuilt: never edit these structs.
#include <cstdint>
#include <cstring>

struct Buffer {
  const char* send;
  char* recv;
  size_t count;
  int32_t dtype;
};

struct Transfer {
  const Buffer* buffers;
  size_t buffer_count;
  const size_t *send_counts, *recv_counts;
  int32_t op, root;
  void* stream;
  void** pending;
};

using Method = int (*)(void* self, const Transfer*, char* error);

struct Table {
  void* self;
  Method allreduce, reducescatter, broadcast, allgather, alltoall, to_host, from_host;
  void* wait;
  uint64_t version;
  void* reserved[22];
};

// Writes what it was given to the last buffer's `recv`, as int64s.
template <int method>
int echo(void* self, const Transfer* transfer, char* error) {
  const Buffer& last = transfer->buffers[transfer->buffer_count - 1];
  if (!last.recv) return std::strcpy(error, "nowhere to write"), 1;
  const auto first = [](const size_t* counts) { return counts ? int64_t(*counts) : -1; };
  const int64_t seen[] = {method,
                          int64_t(self),
                          int64_t(last.send),
                          int64_t(last.count),
                          last.dtype,
                          first(transfer->send_counts),
                          first(transfer->recv_counts),
                          transfer->op,
                          transfer->root,
                          int64_t(transfer->stream)};
  std::memcpy(last.recv, seen, sizeof seen);
  return 0;
}

extern "C" int open_table(int version, Table* table, char*) {
  *table = {(void*)77, echo<0>, echo<1>, echo<2>, echo<3>, echo<4>};
  table->version = version;
  return 0;
}
