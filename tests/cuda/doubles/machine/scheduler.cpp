#include "tests/cuda/doubles/machine/scheduler.hpp"
#include "tests/cuda/doubles/machine/violation.hpp"

#include <algorithm>

namespace tp_plan::doubles {

std::shared_ptr<Stream> Scheduler::create_stream(int gpu) {
  auto stream = std::make_shared<Stream>();
  stream->id = streams_created_++;
  stream->gpu = gpu;
  streams_.push_back(stream);
  return stream;
}

void Scheduler::enqueue(Stream& stream, const Origin& origin, std::vector<Access> accesses,
                        Work work) {
  require(!stream.captured, "the host waits for a stream that is captured");
  Gpu& gpu = gpus_[stream.gpu];
  stream.clock.join(host_clock_);
  stream.clock.tick(stream.id);
  for (Access& access : accesses) {
    gpu.races.check(stream.id, stream.clock, origin, std::move(access));
  }
  stream.queue.push_back({gpu.host_time, std::move(work)});
  ++activity_;
}

std::shared_ptr<Mark> Scheduler::mark(Stream& stream) {
  auto mark = std::make_shared<Mark>();
  enqueue(stream, {}, {}, [mark](Nanoseconds& time) {
    mark->reached = true;
    mark->time = time;
    return Progress::Finished;
  });
  mark->gpu = stream.gpu;
  mark->clock = stream.clock;
  return mark;
}

std::vector<std::shared_ptr<Mark>> Scheduler::mark_all(int gpu) {
  std::vector<std::shared_ptr<Mark>> marks;
  for (const auto& stream : streams_) {
    if (stream->gpu == gpu) marks.push_back(mark(*stream));
  }
  return marks;
}

void Scheduler::enqueue_wait(Stream& stream, const std::shared_ptr<Mark>& mark) {
  stream.clock.join(mark->clock);
  enqueue(stream, {}, {}, [mark](Nanoseconds& time) {
    if (!mark->reached) return Progress::Blocked;
    time = std::max(time, mark->time);
    return Progress::Finished;
  });
}

bool Scheduler::advance(Stream& stream) {
  if (stream.queue.empty() || gpus_[stream.gpu].stalled) return false;
  const Stream::Entry& entry = stream.queue.front();
  stream.time = std::max(stream.time, entry.enqueued_at);
  const Progress progress = entry.work(stream.time);
  if (progress == Progress::Blocked) return false;
  if (progress == Progress::Finished) stream.queue.pop_front();
  ++activity_;
  return true;
}

bool Scheduler::step() {
  constexpr std::uint64_t kLongestBurst = 8;
  const std::uint64_t first = random_();
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    Stream& stream = *streams_[(first + i) % streams_.size()];
    if (!advance(stream)) continue;
    // Bursts let one stream get well ahead of another.
    std::uint64_t more = random_() % kLongestBurst;
    while (more > 0 && advance(stream)) --more;
    return true;
  }
  return false;
}

void Scheduler::observe(int gpu, const VectorClock& clock, Nanoseconds time) {
  host_clock_.join(clock);
  gpus_[gpu].host_time = std::max(gpus_[gpu].host_time, time);
  gpus_[gpu].races.forget(host_clock_);
  std::erase_if(streams_, [this](const auto& stream) {
    return stream->destroyed && stream->queue.empty() &&
           host_clock_.of(stream->id) == stream->clock.of(stream->id);
  });
}

void Scheduler::align_times(const std::vector<int>& gpus) {
  Nanoseconds latest = 0;
  for (const int gpu : gpus) latest = std::max(latest, gpus_[gpu].host_time);
  for (const int gpu : gpus) gpus_[gpu].host_time = latest;
}

}  // namespace tp_plan::doubles
