#include "tests/cuda/doubles/runtime/call.hpp"

// Graphs, which are launched where they were captured.

namespace tp_plan::doubles {

struct CapturedWork {
  Capture calls;
};

}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call({__func__}, [&](World& world) {
    const auto queue = world.stream_of(stream);
    require(!queue->captured, "the stream is captured already");
    require(mode != cudaStreamCaptureModeGlobal, "other threads' calls would break this capture");
    queue->captured = std::make_shared<Capture>();
    queue->captured->streams = {queue};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const auto body = [&](World& world) {
    const auto queue = world.stream_of(stream);
    const std::shared_ptr<Capture> calls = queue->captured;
    if (!calls || calls->streams[0] != queue) violate("no capture began on this stream");
    for (const auto& each : calls->streams) each->captured.reset();
    answer(pGraph) = world.graphs.add(std::make_shared<CapturedWork>(CapturedWork{*calls}));
    return cudaSuccess;
  };
  return runtime_call({__func__}, body, AfterViolation::Run);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return runtime_call({__func__}, [&](World& world) {
    require(flags == 0, "unknown flags {}", flags);
    answer(pGraphExec) = world.launchable_graphs.add(world.graphs.at(graph));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return runtime_call({__func__}, [&](World& world) {
    const auto graph = world.launchable_graphs.at(graphExec);
    const std::shared_ptr<Stream>& origin = graph->calls.streams[0];
    require(origin == world.stream_of(stream),
            "the double launches a graph only on the stream that it came from");
    world.require_current(origin->gpu, "the stream");
    for (const auto& call : graph->calls) call();
    for (const auto& other : graph->calls.streams)
      require(origin->clock.of(other->id) == other->clock.of(other->id),
              "the capture ended before one of its streams had been joined");
    ++world.counts.graph_launches;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const auto body = [&](World& world) {
    world.graphs.remove(graph);
    return cudaSuccess;
  };
  return runtime_call({__func__}, body, AfterViolation::Run);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  const auto body = [&](World& world) {
    world.launchable_graphs.remove(graphExec);
    return cudaSuccess;
  };
  return runtime_call({__func__}, body, AfterViolation::Run);
}
