#include "tests/cuda/doubles/machine/world.hpp"

#include <chrono>
#include <set>
#include <thread>

#include "tests/cuda/doubles/machine/environment.hpp"

namespace tp_plan::doubles {
namespace {

// Not destroyed at exit, when a program's own statics may still release their handles.
World* current_world = nullptr;
thread_local HostThread calling_thread;

/// Lets the other host threads call, for as long as it lives.
struct Unlocked {
  Unlocked() { world_lock().unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { world_lock().lock(); }
};

}  // namespace

World::World(const Machine& described)
    : machine(described), scheduler(described.gpus, described.seed) {}

std::shared_ptr<Stream> World::stream_of(cudaStream_t handle) const {
  require(handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread,
          "the default stream is used");
  return streams.at(handle);
}

void World::require_current(int gpu, const char* what) const {
  require(has_gpu(gpu) && gpu == host_thread().gpu,
          "{} belongs to GPU {}, but the current device is {}", what, gpu, host_thread().gpu);
}

bool World::share_nvlink(int first, int second) const {
  return machine.nvlink_domain > 1 &&
         first / machine.nvlink_domain == second / machine.nvlink_domain;
}

void World::submit(Stream& stream, const Origin& origin, std::vector<Access> accesses, Work work) {
  if (stream.captured) {
    stream.captured->emplace_back([=, this, &stream] { submit(stream, origin, accesses, work); });
    return;
  }
  std::erase_if(accesses, [](const Access& access) { return access.ranges.empty(); });
  // The libraries would read their operands over the host's link many times, or not at all.
  const bool may_reach_host =
      origin.kernel != nullptr || std::string_view(origin.call).starts_with("cudaMem");
  for (const Access& access : accesses) {
    memory.admit(stream.gpu, access);
    require(may_reach_host || !memory.is_pinned(access.hull().begin), "{} is in the host's memory",
            access.name);
  }
  scheduler.enqueue(stream, origin, std::move(accesses), std::move(work));
}

void World::submit(Stream& stream, const Origin& origin, std::vector<Access> accesses,
                   Nanoseconds duration, std::function<void()> run) {
  submit(stream, origin, std::move(accesses), [duration, run = std::move(run)](Nanoseconds& time) {
    run();
    time += duration;
    return Progress::Finished;
  });
}

bool World::poll(const std::function<bool()>& done) {
  // Some polls come back early, which catches a caller that takes one poll for a wait.
  const bool brief = scheduler.random()() % 4 == 0;
  while (!done()) {
    if (!scheduler.step()) {
      const Unlocked unlocked;
      std::this_thread::yield();
      return false;
    }
    if (brief) return done();
  }
  return true;
}

void World::wait_until(const std::function<bool()>& done) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kPatience{60};
  auto last_active = Clock::now();
  std::int64_t activity = scheduler.activity();
  for (throw_if_violated(); !done(); throw_if_violated()) {
    if (scheduler.step()) continue;
    if (std::exchange(activity, scheduler.activity()) != scheduler.activity()) {
      last_active = Clock::now();
    }
    require(Clock::now() - last_active < kPatience, "hangs: nothing has moved for {} s",
            kPatience.count());
    const Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void World::wait_for(const Mark& mark) {
  wait_until([&] { return mark.reached; });
  scheduler.observe(mark.gpu, mark.clock, mark.time);
}

void World::throw_if_violated() const {
  if (!violation.empty()) throw Violation(violation);
}

std::mutex& world_lock() {
  static std::mutex lock;
  return lock;
}

World& the_world() {
  if (current_world == nullptr) replace_world(machine_from_environment());
  return *current_world;
}

void replace_world(const Machine& machine) {
  delete std::exchange(current_world, new World(machine));
}

HostThread& host_thread() {
  if (calling_thread.world != the_world().identity) calling_thread = {the_world().identity};
  return calling_thread;
}

bool enter(const Origin& origin, const std::function<void(World&)>& body, AfterViolation after) {
  const std::scoped_lock lock(world_lock());
  World& world = the_world();
  if (!world.violation.empty() && after == AfterViolation::Skip) return false;
  try {
    body(world);
  } catch (const Violation& broken) {
    if (world.violation.empty()) world.violation = origin.describe() + ": " + broken.what();
  }
  return world.violation.empty();
}

const char* lasting_text(const std::string& text) {
  static std::mutex lock;
  static auto* const texts = new std::set<std::string>;
  const std::scoped_lock held(lock);
  return texts->insert(text).first->c_str();
}

}  // namespace tp_plan::doubles
