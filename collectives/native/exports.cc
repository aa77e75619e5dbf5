// What `collectives/core.py` calls through ctypes. Each function that can fail returns non-zero
// and leaves its reason in `error`.
#include "channel.h"
#include "kernels.h"
#include "pool.h"

namespace rankwise {

RANKWISE_EXPORT size_t rankwise_window_bytes(int ranks) { return shared_window_bytes(ranks); }

RANKWISE_EXPORT const char* rankwise_instruction_set() { return kernels().name; }

RANKWISE_EXPORT size_t rankwise_idle_pool_bytes() { return pool::idle_bytes(); }

// Over `window` if there is one, else over `mpi`.
RANKWISE_EXPORT int rankwise_open(const Membership* members, std::byte* window,
                                  const MpiLibrary* mpi, uint64_t* id, TransportTable* host_table,
                                  char* error) {
  return catch_into(error, [&] {
    *id = Channel::add(window ? make_shared_fabric(*members, window)
                              : make_mpi_fabric(*members, *mpi));
    *host_table = Channel::find(*id)->host_table();
  });
}

RANKWISE_EXPORT int rankwise_attach_vendor(uint64_t id, const TransportTable* table, char* error) {
  return catch_into(error, [&] { Channel::find(id)->attach_vendor(*table); });
}

RANKWISE_EXPORT int rankwise_count_refusal(uint64_t id, char* error) {
  return catch_into(error, [&] { Channel::find(id)->count_refusal(); });
}

RANKWISE_EXPORT int rankwise_close(uint64_t id, bool* was_broken, char* error) {
  return catch_into(error, [&] {
    *was_broken = Channel::close(id);
    pool::release_idle();
  });
}

}  // namespace rankwise
