// Threads that share one product. A decode step has hundreds of products of some microseconds
// each, and waking a sleeping thread takes as long, so the workers spin between them.
#pragma once

#include <immintrin.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

class Workers {
 public:
  using Part = std::function<void(int64_t)>;

  explicit Workers(int threads) : threads_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this] { WorkerLoop(); }).detach();
  }

  int threads() const { return threads_; }

  // Calls `part(i)` for each `i` below `count`.
  // The caller works too, and waits only for parts that a worker has begun. So a worker that is
  // asleep, or that the system has set aside, delays nothing.
  void Run(int64_t count, const Part& part) {
    std::unique_lock run_lock(run_mutex_, std::defer_lock);
    if (count == 1 || !run_lock.try_lock()) {
      for (int64_t i = 0; i < count; ++i) part(i);
      return;
    }
    part_ = &part;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard lock(sleep_mutex_);
      wake_up_.notify_all();
    }
    RunUnclaimedParts();
    for (int spins = 1; unfinished_ > 0; ++spins) Pause(spins);
  }

 private:
  static constexpr std::chrono::microseconds kSpinTime{1000};

  static void Pause(int spins) {
    if (spins % 32) _mm_pause();
    else std::this_thread::yield();
  }

  void RunUnclaimedParts() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*part_)(count_ - left);
      --unfinished_;
    }
  }

  void WorkerLoop() {
    // As XLA's own threads do. Otherwise a sum would depend on which thread computed it.
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
    for (;; RunUnclaimedParts()) {
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 1; unclaimed_ == 0; ++spins) {
        Pause(spins);
        if (spins % 32 || std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        if (unclaimed_ == 0) wake_up_.wait(lock);
        --sleepers_;
        break;
      }
    }
  }

  const int threads_;
  const Part* part_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex run_mutex_, sleep_mutex_;
  std::condition_variable wake_up_;
};
