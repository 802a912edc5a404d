#pragma once

#include <barrier>
#include <exception>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

// Threads that stay alive between jobs, as an application's do. The caller is member 0.
class Team {
public:
  explicit Team(size_t size) : turn_(size), errors_(size) {
    for (size_t member = 1; member < size; member++)
      threads_.emplace_back([this, member] {
        while (turn_.arrive_and_wait(), job_) take_part(member);
      });
  }
  ~Team() {
    job_ = nullptr;
    turn_.arrive_and_wait();
  }

  size_t size() const { return errors_.size(); }

  // Returns when every member has done the job, and rethrows what one of them threw.
  void run(const std::function<void(size_t member)> &job) {
    job_ = &job;
    turn_.arrive_and_wait();
    take_part(0);
    std::exception_ptr thrown;
    for (std::exception_ptr &error : errors_)
      if (error) thrown = std::exchange(error, nullptr);
    if (thrown) std::rethrow_exception(thrown);
  }

private:
  void take_part(size_t member) {
    try {
      (*job_)(member);
    } catch (...) {
      errors_[member] = std::current_exception();
    }
    turn_.arrive_and_wait();
  }

  std::barrier<> turn_;
  std::vector<std::exception_ptr> errors_;
  const std::function<void(size_t)> *job_ = nullptr;
  std::vector<std::jthread> threads_;
};
