#include "host/node/window.h"

#include <algorithm>

namespace rankwise {
namespace {

constexpr size_t kWindowBudget = 16 << 20;  // a quarter of Docker's default /dev/shm
// With this, the memory that one round touches stays in a core's own cache.
constexpr size_t kLargestSlot = 256 << 10;

size_t slot_bytes_for(size_t ranks) {
  return std::clamp(kWindowBudget / (2 * ranks * ranks) / kLine * kLine, kLine, kLargestSlot);
}

}  // namespace

// The areas of all ranks take as much memory as the slots.
size_t Window::area_bytes_for(size_t ranks) { return slot_bytes_for(ranks) * ranks / 2; }

size_t Window::bytes_for(size_t ranks) {
  return sizeof(BarrierCounters) +
         ranks * (ranks * slot_bytes_for(ranks) + 2 * area_bytes_for(ranks));
}

Window::Window(const Members& members, std::byte* memory, Barrier::Poll poll)
    : rank(members.node.place),
      size(members.node.size()),
      slot_bytes(slot_bytes_for(size)),
      area_bytes(area_bytes_for(size)),
      barrier_(members, *reinterpret_cast<BarrierCounters*>(memory), std::move(poll)),
      slots_(memory + sizeof(BarrierCounters)) {}

void Window::exchange() {
  are_slots_swapped_ = !are_slots_swapped_;
  barrier_.arrive_and_wait();
}

void Window::share() {
  next_side_ = 1 - next_side_;
  barrier_.arrive_and_wait();
}

}  // namespace rankwise
