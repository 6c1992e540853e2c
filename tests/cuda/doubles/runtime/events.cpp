#include "tests/cuda/doubles/runtime/call.hpp"

namespace tp_plan::doubles {

struct Event {
  int gpu = 0;
  bool timed = true;
  std::shared_ptr<Mark> last_record;  // a wait keeps the record that it found
  // If it was last recorded in a capture: that capture, and the record of each launch.
  std::weak_ptr<Capture> capture{};
  std::shared_ptr<std::shared_ptr<Mark>> in_graph{};
};

}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return runtime_call({__func__}, [&](World& world) {
    constexpr unsigned kKnown = cudaEventBlockingSync | cudaEventDisableTiming;
    require((flags & ~kKnown) == 0, "unknown flags {}", flags);
    const bool timed = (flags & cudaEventDisableTiming) == 0;
    answer(event) = world.events.add(std::make_shared<Event>(Event{host_thread().gpu, timed, {}}));
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto body = [&](World& world) {
    world.events.remove(event);
    return cudaSuccess;
  };
  return runtime_call({__func__}, body, AfterViolation::Run);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call({__func__}, [&](World& world) {
    const auto recorded = world.events.at(event);
    const auto queue = world.stream_of(stream);
    require(recorded->gpu == queue->gpu, "the event belongs to GPU {} and the stream to GPU {}",
            recorded->gpu, queue->gpu);
    recorded->capture = queue->captured;
    recorded->in_graph = queue->captured ? std::make_shared<std::shared_ptr<Mark>>() : nullptr;
    recorded->last_record = queue->captured ? nullptr : world.scheduler.mark(*queue);
    if (queue->captured)
      queue->captured->emplace_back([&world, &own = *queue, mark = recorded->in_graph] {
        *mark = world.scheduler.mark(own);
      });
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return runtime_call({__func__}, [&](World& world) {
    require(flags == cudaEventWaitDefault, "flags {} are for stream capture", flags);
    const auto queue = world.stream_of(stream);
    const auto awaited = world.events.at(event);
    if (awaited->in_graph) {
      const std::shared_ptr<Capture> capture = awaited->capture.lock();
      if (!capture) violate("the event was recorded in a capture that has ended");
      require(!queue->captured || queue->captured == capture, "two captures would merge");
      if (!std::exchange(queue->captured, capture)) capture->streams.push_back(queue);
      capture->emplace_back([&world, &own = *queue, mark = awaited->in_graph] {
        world.scheduler.enqueue_wait(own, *mark);
      });
      return cudaSuccess;
    }
    const auto record = awaited->last_record;
    require(!record || !queue->captured, "a capture waits for work outside it");
    // An event that was never recorded stands for no work.
    if (record && world.machine.fault != Fault::DroppedEventWait) {
      world.scheduler.enqueue_wait(*queue, record);
    }
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call({__func__}, [&](World& world) {
    const auto record = world.events.at(event)->last_record;
    require(!world.events.at(event)->in_graph, "the event was recorded in a capture");
    ++world.counts.host_waits;
    if (!record) return cudaSuccess;
    if (!world.poll([&] { return record->reached; })) return cudaErrorNotReady;
    world.scheduler.observe(record->gpu, record->clock, record->time);
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call({__func__}, [&](World& world) {
    const auto first = world.events.at(start);
    const auto second = world.events.at(end);
    require(first->timed && second->timed, "an event was created with timing disabled");
    require(first->last_record && second->last_record, "an event was never recorded");
    require(first->gpu == second->gpu, "the events belong to different GPUs");
    if (!first->last_record->reached || !second->last_record->reached) return cudaErrorNotReady;
    answer(ms) = static_cast<double>(second->last_record->time - first->last_record->time) / 1e6;
    return cudaSuccess;
  });
}
