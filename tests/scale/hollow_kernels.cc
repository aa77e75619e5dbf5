// Takes the place of `host/kernels.cc` where the tensors of all ranks would not fit in memory.
#include "host/kernels.h"

namespace rankwise {

void copy(std::byte*, const std::byte*, size_t, Store) {}

const std::vector<Kernels>& available_kernels() {
  static const std::vector<Kernels> hollow{
      {"hollow", [](const Reduction&) {}, [](const Conversion&) {}}};
  return hollow;
}

KeepSubnormals::KeepSubnormals() : saved_mode_(0) {}
KeepSubnormals::~KeepSubnormals() {}

}  // namespace rankwise
