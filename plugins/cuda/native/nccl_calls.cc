// NCCL on a stream of its own, ordered against TensorFlow's work by events.
#include <mutex>

#include "ccl_calls.h"

namespace rankwise {

class NcclCalls final : public CclCalls {
 public:
  // Filled by `nccl.py`, from the CUDA driver.
  struct Runtime {
    void *context, *stream;
    int (*push_context)(void*);
    int (*pop_context)(void**);
    int (*synchronize_context)();
    int (*create_event)(void**, unsigned);
    int (*destroy_event)(void*);
    int (*record_event)(void*, void*);
    int (*query_event)(void*);
    int (*wait_for_event)(void*, void*, unsigned);
    int (*get_error_name)(int, const char**);
    int (*copy_to_host)(void*, uintptr_t, size_t, void*);
    int (*copy_to_device)(uintptr_t, const void*, size_t, void*);
  };

  NcclCalls(const CclLibrary& library, const Runtime& cuda) : CclCalls(library), cuda_(cuda) {}

  void to_host(const Transfer& transfer) override {
    copy(transfer, [&](const Buffer& each) {
      return cuda_.copy_to_host(each.recv, uintptr_t(each.send), each.bytes(), cuda_.stream);
    });
  }

  void from_host(const Transfer& transfer) override {
    copy(transfer, [&](const Buffer& each) {
      return cuda_.copy_to_device(uintptr_t(each.recv), each.send, each.bytes(), cuda_.stream);
    });
  }

 private:
  static constexpr int kNcclInProgress = 7, kCudaNotReady = 600;
  static constexpr unsigned kEventWithoutTiming = 2;

  // Makes the device current on this thread, and keeps other threads out of the communicator.
  struct Scope {
    explicit Scope(NcclCalls& calls) : cuda(calls.cuda_), lock(calls.mutex_) {
      calls.check_cuda(cuda.push_context(cuda.context));
    }
    ~Scope() {
      void* popped;
      cuda.pop_context(&popped);
    }
    const Runtime& cuda;
    const std::lock_guard<std::mutex> lock;
  };

  void run_in_scope(const std::function<void()>& body) override {
    const Scope scope(*this);
    body();
  }

  void* begin(const Transfer& transfer) override {
    if (transfer.stream) {
      void* inputs_ready = record_on(transfer.stream);
      check_cuda(cuda_.wait_for_event(cuda_.stream, inputs_ready, 0));
      check_cuda(cuda_.destroy_event(inputs_ready));
    } else {
      // The outputs are allocated by now, so this also waits for their memory's last user.
      check_cuda(cuda_.synchronize_context());
    }
    return cuda_.stream;
  }

  void* end(const Transfer&) override {
    // The communicator is non-blocking: until it has settled, its kernel may not be queued.
    poll_until([&] { return has_settled(); });
    return record_on(cuda_.stream);
  }

  void wait(void* event) override {
    poll_until([&] {
      const Scope scope(*this);
      const int state = cuda_.query_event(event);
      has_settled();
      if (state == kCudaNotReady) return false;
      check_cuda(state);
      check_cuda(cuda_.destroy_event(event));
      return true;
    });
  }

  // On our stream, because the driver's blocking copy may return before the bytes have arrived.
  void copy(const Transfer& transfer, const std::function<int(const Buffer&)>& start) {
    void* done = nullptr;
    run_in_scope([&] {
      for (const Buffer& each : transfer) check_cuda(start(each));
      done = record_on(cuda_.stream);
    });
    wait(done);
  }

  bool is_failure(int result) const override { return result != 0 && result != kNcclInProgress; }

  bool has_settled() const {
    int state = 0;
    check(lib_.get_async_error(lib_.comm, &state));
    check(state);
    return state == 0;
  }

  void* record_on(void* stream) const {
    void* event;
    check_cuda(cuda_.create_event(&event, kEventWithoutTiming));
    check_cuda(cuda_.record_event(event, stream));
    return event;
  }

  void check_cuda(int result) const {
    const char* name = nullptr;
    if (result == 0) return;
    cuda_.get_error_name(result, &name);
    throw std::runtime_error(name ? name : "CUDA error " + std::to_string(result));
  }

  const Runtime cuda_;
  std::mutex mutex_;
};

}  // namespace rankwise

RANKWISE_DEFINE_CCL_CALLS(rankwise::NcclCalls)
