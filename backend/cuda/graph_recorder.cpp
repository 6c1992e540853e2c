#include "backend/cuda/graph_recorder.hpp"

#include "backend/cuda/checks.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan::cuda {

int GraphRecorder::record(const std::function<void()>& issue) {
  cudaStream_t stream = timeline_.return_to_compute();
  // The capture is thread-local, because other threads drive other GPUs or watch this one, and must
  // stay free to make any call.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  cudaGraph_t graph = nullptr;
  try {
    timeline_.begin_capture();
    issue();
    timeline_.join_captured();
    timeline_.end_capture();
  } catch (...) {
    timeline_.end_capture();
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) Release()(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  const CapturedGraph captured(graph);
  cudaGraphExec_t launchable = nullptr;
  check(cudaGraphInstantiateWithFlags(&launchable, graph, 0), "cudaGraphInstantiateWithFlags");
  graphs_.emplace_back(launchable);
  return length(graphs_) - 1;
}

void GraphRecorder::replay(int recording, int instructions, int timer) {
  // The replay poses as communication, so that it gets a start event of its own. Its time then
  // excludes the time that recording took.
  timeline_.begin_instruction({Transfer{}, "a graph"});
  check(cudaGraphLaunch(graphs_.at(recording).get(), timeline_.current_stream()),
        "cudaGraphLaunch");
  timeline_.end_instruction(timer, instructions);
  timeline_.join_streams();
}

}  // namespace tp_plan::cuda
