// The functions that `collectives/runtime/core.py` calls through ctypes. Each one that can fail
// returns non-zero and leaves its reason in `error`.
#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "core/channel.h"
#include "host/kernels.h"
#include "host/pool.h"

namespace rankwise {

RANKWISE_EXPORT size_t rankwise_window_bytes(int ranks) { return Window::bytes_for(ranks); }

// Python's `os.memfd_create` is missing from builds for older C libraries, such as conda's.
RANKWISE_EXPORT int rankwise_create_memory_file() {
  const int file = syscall(SYS_memfd_create, "rankwise", MFD_CLOEXEC);
  return file < 0 ? -errno : file;
}

RANKWISE_EXPORT const char* rankwise_instruction_set() { return kernels().name; }

RANKWISE_EXPORT size_t rankwise_idle_pool_bytes() { return pool::idle_bytes(); }

// `window` is the memory of this rank's node. `mpi` is null for a group on one node.
RANKWISE_EXPORT int rankwise_open(const Membership* members, std::byte* window,
                                  const MpiLibrary* mpi, uint64_t* id, TransportTable* host_table,
                                  char* error) {
  return catch_into(error, [&] {
    *id = Channel::add(*members, window, mpi);
    *host_table = Channel::find(*id)->host_table();
  });
}

RANKWISE_EXPORT int rankwise_attach_vendor(uint64_t id, const TransportTable* table,
                                           bool is_self_test, char* error) {
  return catch_into(error, [&] { Channel::find(id)->attach_vendor(*table, is_self_test); });
}

RANKWISE_EXPORT int rankwise_has_stream_waited(uint64_t id, bool* answer, char* error) {
  return catch_into(error, [&] { *answer = Channel::find(id)->vendor()->has_stream_waited(); });
}

RANKWISE_EXPORT int rankwise_attach_hierarchy(uint64_t id, const NodeLayout* layout, char* error) {
  return catch_into(error, [&] { Channel::find(id)->attach_hierarchy(*layout); });
}

// The next three functions take this handle. It lets the watchdog sample a group even while that
// group closes.
using ProgressHandle = std::shared_ptr<Progress>;

RANKWISE_EXPORT ProgressHandle* rankwise_hold_progress(uint64_t id) {
  return new ProgressHandle(Channel::find(id)->shared_progress());
}

RANKWISE_EXPORT void rankwise_sample(ProgressHandle* progress, Progress::Sample* into) {
  (*progress)->sample(into);
}

RANKWISE_EXPORT void rankwise_fail(ProgressHandle* progress, Code code, const char* reason) {
  (*progress)->fail({code, reason});
}

RANKWISE_EXPORT void rankwise_release_progress(ProgressHandle* progress) { delete progress; }

// The next five functions do nothing once the group has closed, as it may in the middle of a step.
template <class Body>
void if_open(uint64_t id, Body body) {
  try {
    body(*Channel::find(id));
  } catch (const Error&) {
  }
}

RANKWISE_EXPORT void rankwise_skip_call(uint64_t id) {
  if_open(id, [](Channel& channel) { channel.count_skipped_call(); });
}

RANKWISE_EXPORT int rankwise_has_left_out_calls(uint64_t id) {
  bool answer = false;
  if_open(id, [&](Channel& channel) { answer = channel.has_left_out_calls(); });
  return answer;
}

RANKWISE_EXPORT void rankwise_begin_step(uint64_t id) {
  if_open(id, [](Channel& channel) { channel.steps().begin(); });
}

RANKWISE_EXPORT void rankwise_end_step(uint64_t id, bool has_failed, Harm harm) {
  if_open(id, [&](Channel& channel) { channel.steps().end(has_failed, harm); });
}

RANKWISE_EXPORT void rankwise_excuse_steps(uint64_t id) {
  if_open(id, [](Channel& channel) { channel.steps().excuse(); });
}

RANKWISE_EXPORT int rankwise_close(uint64_t id, bool* was_broken, char* error) {
  return catch_into(error, [&] {
    *was_broken = Channel::close(id);
    pool::release_idle();
  });
}

}  // namespace rankwise
