// libcuda.so.1. A context is its device's Unit, a stream a sim::Stream, and an event a Marker.
#include <algorithm>

#include "device.h"

using namespace sim;

namespace {

constexpr int kNotInitialized = 3, kUnavailable = 46, kNoDevice = 100, kInvalidDevice = 101,
              kInvalidContext = 201, kInvalidHandle = 400, kNotReady = 600;

bool is_initialized = false;
thread_local std::vector<const Unit*> contexts;

template <class Body>
int in_context(Body body) {
  if (contexts.empty()) return kInvalidContext;
  body();
  return 0;
}

}  // namespace

SIM_EXPORT int cuInit(unsigned) { return (is_initialized = !cuda_units().empty()) ? 0 : kNoDevice; }
SIM_EXPORT int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_SIMULATED", 0; }

SIM_EXPORT int cuDeviceGetCount(int* count) {
  return is_initialized ? (*count = cuda_units().size(), 0) : kNotInitialized;
}

SIM_EXPORT int cuDeviceGet(int* device, int ordinal) {
  if (!is_initialized) return kNotInitialized;
  return size_t(*device = ordinal) < cuda_units().size() ? 0 : kInvalidDevice;
}

SIM_EXPORT int cuDeviceGetUuid_v2(void* uuid, int device) {
  return cuda_units().at(device).write_uuid(uuid), 0;
}

SIM_EXPORT int cuDevicePrimaryCtxRetain(const Unit** context, int device) {
  return open(*(*context = &cuda_units().at(device))) ? 0 : kUnavailable;
}

SIM_EXPORT int cuCtxPushCurrent_v2(const Unit* context) { return contexts.push_back(context), 0; }
SIM_EXPORT int cuCtxPopCurrent_v2(const Unit** context) {
  return in_context([&] { *context = contexts.back(), contexts.pop_back(); });
}
SIM_EXPORT int cuCtxGetCurrent(const Unit** context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), 0;
}

SIM_EXPORT int cuCtxSynchronize() {
  ++value("device_synchronizations");
  return in_context([] {
    if (!value("skip_waits")) Stream::synchronize_all();
  });
}

SIM_EXPORT int cuStreamCreate(Stream** stream, unsigned) {
  return in_context([&] { *stream = Stream::create(); });
}

SIM_EXPORT int cuStreamWaitEvent(Stream* stream, Marker* event, unsigned) {
  ++value("event_waits");
  return in_context([&] {
    if (!value("skip_waits")) stream->wait_for(*event);
  });
}

SIM_EXPORT int cuEventCreate(Marker** event, unsigned) {
  return in_context([&] { *event = new Marker, ++value("live_events"); });
}
SIM_EXPORT int cuEventDestroy_v2(Marker* event) { return delete event, --value("live_events"), 0; }
SIM_EXPORT int cuEventRecord(Marker* event, Stream* stream) {
  return stream ? in_context([&] { *event = stream->mark(); }) : kInvalidHandle;
}
SIM_EXPORT int cuEventQuery(Marker* event) { return event->poll() ? 0 : kNotReady; }

SIM_EXPORT int cuMemcpyDtoHAsync_v2(char* to, const void* from, size_t bytes, Stream* stream) {
  value("staged_bytes") += bytes;
  return in_context([&] { stream->add([=] { std::copy_n(reach(from), bytes, to); }); });
}
SIM_EXPORT int cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t bytes, Stream* stream) {
  return in_context([&] { stream->add([=] { std::copy_n(from, bytes, reach(to)); }); });
}

// For tests that have no TensorFlow to allocate for them.
SIM_EXPORT int cuMemAlloc_v2(void** address, size_t bytes) {
  return in_context([&] { *address = allocate(bytes); });
}
SIM_EXPORT int cuMemcpyHtoD_v2(void* to, const char* from, size_t bytes) {
  return in_context([&] { std::copy_n(from, bytes, reach(to)); });
}
SIM_EXPORT int cuMemcpyDtoH_v2(char* to, const void* from, size_t bytes) {
  return in_context([&] { std::copy_n(reach(from), bytes, to); });
}
