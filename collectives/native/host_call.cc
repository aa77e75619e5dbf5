#include "host_call.h"

#include <cstring>

#include "error.h"

namespace rankwise {
namespace {

struct BytesCall final : Call {
  using Call::Call;

  std::byte* allocate(size_t, const Shape& shape) override {
    result.resize(shape[0]);
    return reinterpret_cast<std::byte*>(result.data());
  }

  std::string result;
};

}  // namespace

std::string gather_bytes(Channel& channel, const Plan& plan, std::string_view own) {
  BytesCall call(plan);
  call.inputs = {
      {DType::kUint8, 1, {int64_t(own.size())}, reinterpret_cast<const std::byte*>(own.data())}};
  channel.run(call);
  return std::move(call.result);
}

std::vector<std::string> gather_texts(Channel& channel, const Plan& plan, std::string_view own) {
  size_t length = own.size();
  const std::string all = gather_bytes(
      channel, plan, std::string(reinterpret_cast<char*>(&length), sizeof length).append(own));
  std::vector<std::string> texts;
  for (size_t offset = 0; offset < all.size(); offset += sizeof length + length) {
    std::memcpy(&length, &all[offset], sizeof length);
    texts.push_back(all.substr(offset + sizeof length, length));
  }
  return texts;
}

// For `collectives/objects.py`. Returns 0 and the gathered bytes, or else TensorFlow's code for the
// failure and its text. Either lasts until `rankwise_free_bytes(*holder)`.
RANKWISE_EXPORT int rankwise_gather_bytes(const std::byte* plan_bytes, size_t plan_size,
                                          const char* own, size_t own_size, std::string** holder,
                                          const char** result, size_t* result_size) {
  std::string& text = *(*holder = new std::string);
  int code = 0;
  try {
    const Plan plan(plan_bytes, plan_size);
    text = gather_bytes(*Channel::find(plan.channel), plan, {own, own_size});
  } catch (const std::exception& failure) {
    text = failure.what();
    code = int(code_of(failure));
  }
  *result = text.data();
  *result_size = text.size();
  return code;
}

RANKWISE_EXPORT void rankwise_free_bytes(std::string* holder) { delete holder; }

}  // namespace rankwise
