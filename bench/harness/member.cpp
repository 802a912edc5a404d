#include "harness/member.hpp"

#include <cstring>
#include <ctime>
#include <future>
#include <sched.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <system_error>
#include <thread>
#include <unistd.h>

namespace {

struct Setup {
  Settings settings;
  co_framework framework;
  Start start;
  size_t largest_size;
};

struct Order {
  bool is_check;
  Mover mover;
  Direction direction;
  size_t size;
  double seconds;
};

struct Reply {
  Effort effort;
  char failure[256] = "";
};

void check_call(bool has_succeeded, const char *name) {
  if (!has_succeeded) throw std::system_error(errno, std::generic_category(), name);
}

template <class Message> void send_message(int socket, const Message &message) {
  check_call(send(socket, &message, sizeof message, MSG_NOSIGNAL) == sizeof message, "writing to a member");
}

template <class Message> std::optional<Message> receive(int socket) {
  Message message;
  if (recv(socket, &message, sizeof message, MSG_WAITALL) != sizeof message) return {};
  return message;
}

void keep_one_core() {
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(sched_getcpu(), &core);
  check_call(sched_setaffinity(0, sizeof core, &core) == 0, "sched_setaffinity");
}

double cpu_seconds() { return double(std::clock()) / CLOCKS_PER_SEC; }

class Transfers {
public:
  explicit Transfers(const Setup &setup)
      : bench_(setup.settings, "member", setup.framework), span_(setup.largest_size),
        driver_(bench_.new_driver()), buffer_(driver_->allocate_touched(span_)),
        memory_(bench_.backend, span_), source_(const_cast<byte *>(random_bytes(span_))),
        sink_(scratch_bytes(span_)) {
    const auto upload = [&] { move(Mover::Coaster, Direction::Up, source_, span_); };
    if (setup.start != Start::LowPriorityThreadFirst) {
      upload();
      return;
    }
    std::async(std::launch::async, [&] {
      check_call(setpriority(PRIO_PROCESS, gettid(), 19) == 0, "setpriority");
      upload();
    }).get();
  }

  Effort carry_out(const Order &order) {
    if (order.is_check) {
      check_round_trip(order.size);
      return {};
    }
    Windows windows(order.size, span_);
    byte *host = order.direction == Direction::Up ? source_ : sink_;
    Effort effort;
    const double start = now(), cpu_start = cpu_seconds();
    do {
      move(order.mover, order.direction, host + windows.next(), order.size);
      effort.bytes += order.size;
      effort.seconds = now() - start;
    } while (effort.seconds < order.seconds);
    // The kernel books a thread's time when it stops, and threads that linger count too.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    effort.cpu_seconds = cpu_seconds() - cpu_start;
    return effort;
  }

private:
  void move(Mover mover, Direction direction, byte *host, size_t size) {
    if (mover == Mover::Peer) return driver_->transfer(direction, {buffer_.get(), 0, host, size});
    check(direction == Direction::Up ? co_sync_in(memory_, 0, host, size)
                                     : co_sync_out(memory_, 0, host, size));
  }

  void check_round_trip(size_t size) {
    byte *sent = source_ + Windows(size, span_).next();
    poison(sink_, size);
    move(Mover::Coaster, Direction::Up, sent, size);
    move(Mover::Coaster, Direction::Down, sink_, size);
    expect_same(sink_, sent, {size});
  }

  Bench bench_;
  size_t span_;
  std::unique_ptr<Driver> driver_;
  Buffer buffer_;
  coaster::Memory memory_;
  byte *source_, *sink_;
};

} // namespace

Member::Member(const Bench &bench, Start start, size_t largest_size) {
#ifndef _OPENMP
  if (start == Start::BoundByOpenMp) throw Skipped("this program was built without OpenMP");
#endif
  int ends[2];
  check_call(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "socketpair");
  socket_ = ends[0];
  send_message(socket_, Setup{bench.settings, bench.framework, start, largest_size});

  std::vector<const char *> environment;
  if (start == Start::BoundByOpenMp) environment.push_back("OMP_PROC_BIND=true");
  for (char **variable = environ; *variable; variable++) environment.push_back(*variable);
  environment.push_back(nullptr);
  const char *arguments[] = {"coaster-bench", member_option, nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const int error = posix_spawn(&process_, "/proc/self/exe", &actions, nullptr,
                                const_cast<char **>(arguments), const_cast<char **>(environment.data()));
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error == 0) return;
  close(socket_);
  throw std::system_error(error, std::generic_category(), "starting a member");
}

Member::~Member() {
  close(socket_);
  waitpid(process_, nullptr, 0);
}

void Member::begin_check(size_t size) const { send_message(socket_, Order{true, {}, {}, size, 0}); }

void Member::begin_transfers(Mover mover, Direction direction, size_t size, double seconds) const {
  send_message(socket_, Order{false, mover, direction, size, seconds});
}

Effort Member::finish() const {
  const std::optional<Reply> reply = receive<Reply>(socket_);
  if (!reply) throw std::runtime_error("a member process has ended");
  if (reply->failure[0]) throw std::runtime_error(reply->failure);
  return reply->effort;
}

int serve_as_member() {
  const std::optional<Setup> setup = receive<Setup>(STDIN_FILENO);
  if (!setup) throw std::invalid_argument(std::string(member_option) + " is for this program's own use");
  if (setup->start == Start::OneCore) keep_one_core();
  std::optional<Transfers> transfers;
  while (const std::optional<Order> order = receive<Order>(STDIN_FILENO)) {
    Reply reply;
    try {
      if (!transfers) transfers.emplace(*setup);
      reply.effort = transfers->carry_out(*order);
    } catch (const std::exception &error) {
      std::strncpy(reply.failure, error.what(), sizeof reply.failure - 1);
    }
    send_message(STDIN_FILENO, reply);
  }
  return 0;
}
