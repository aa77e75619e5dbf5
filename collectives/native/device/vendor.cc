#include "device/vendor.h"

#include <thread>

#include "base/error.h"
#include "device/waiter.h"

namespace rankwise {
namespace {

constexpr std::chrono::seconds kAbortAtClose{10};

}  // namespace

std::shared_ptr<Vendor> Vendor::attach(const TransportTable& table,
                                       std::shared_ptr<Progress> progress, bool is_self_test) {
  const std::shared_ptr<Vendor> vendor(new Vendor(table, progress, is_self_test));
  progress->on_failure([weak = std::weak_ptr(vendor)] {
    if (const auto vendor = weak.lock()) vendor->start_abort();
  });
  return vendor;
}

void* Vendor::usable(void* stream) {
  if (!stream || !table_.takes_stream) return stream;
  const std::lock_guard lock(mutex_);
  if (stream != checked_stream_ && !is_closed_) {
    checked_stream_ = stream;
    usable_stream_ = table_.takes_stream(table_.self, stream) ? stream : nullptr;
  }
  return usable_stream_;
}

bool Vendor::has_stream_waited() const {
  const std::lock_guard lock(mutex_);
  return waiting_stream_;
}

void Vendor::dispatch(Method method, const Call& call, Transfer transfer,
                      std::shared_ptr<void> pending_call) {
  transfer.stream = usable(transfer.stream);
  const bool can_stream_wait = table_.queue_wait && transfer.stream;
  void* token = nullptr;
  if (table_.wait && (call.wait_mode == WaitMode::kFinish ||
                      (call.wait_mode == WaitMode::kStream && can_stream_wait)))
    transfer.pending = &token;
  try {
    call_transport(table_.*method, table_.self, transfer);
  } catch (const std::exception& error) {
    fail(failure_of(call.plan.title, error));
    throw;
  }
  if (!token) return;

  const std::lock_guard lock(mutex_);
  ++launched_;
  held_.push_back(call.keep_alive);
  waiter::add([self = shared_from_this(), token, title = std::string(call.plan.title),
               pending_call = std::move(pending_call)] { self->await(token, title); });
}

void Vendor::await(void* token, const std::string& title) {
  char error[kErrorBytes] = "";
  if (table_.wait(table_.self, token, error)) fail(failure_of(title, error));
  const std::lock_guard lock(mutex_);
  if (++completed_ > stream_waited_) held_.pop_front();
  has_completed_.notify_all();
}

bool Vendor::queue_wait(void* stream) {
  stream = usable(stream);
  if (!table_.queue_wait || !stream) return false;
  const std::lock_guard lock(mutex_);
  // This check is under the lock, so that no abort can start before the stream has been told to
  // wait.
  progress_->throw_if_failed();
  if (is_closed_ || (stream_waited_ == launched_ && stream == waiting_stream_)) return true;
  char error[kErrorBytes] = "";
  if (table_.queue_wait(table_.self, stream, error)) throw std::runtime_error(error);
  stream_waited_ = launched_;
  waiting_stream_ = stream;
  // TensorFlow reuses memory in the order of this stream, so the tensors are safe from here on.
  // Releasing them lets the host run steps ahead of the device without holding a set of gradients
  // for each step.
  held_.clear();
  return true;
}

void Vendor::fail(const Error& reason) {
  progress_->fail(reason);
  std::unique_lock lock(mutex_);
  has_completed_.wait(lock, [&] { return !is_stream_blocked(); });
  lock.unlock();
  start_abort();
  lock.lock();
  const auto aborted = aborted_;
  lock.unlock();
  if (aborted.valid()) aborted.wait();
}

// The abort runs on a thread of its own, because the watchdog calls this and must never block.
void Vendor::start_abort() {
  const std::lock_guard lock(mutex_);
  if (!table_.abort || aborted_.valid() || is_closed_ || is_stream_blocked()) return;
  std::packaged_task<void()> abort([table = table_] { table.abort(table.self); });
  aborted_ = abort.get_future();
  std::thread(std::move(abort)).detach();
}

void Vendor::close() {
  if (table_.wait) waiter::drain();
  if (progress_->failure()) start_abort();
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  if (aborted_.valid()) aborted_.wait_for(kAbortAtClose);
}

}  // namespace rankwise
