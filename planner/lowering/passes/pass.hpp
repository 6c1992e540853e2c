#pragma once

#include <cstdint>
#include <functional>
#include <string>

// Lowering first emits plain instructions, layer by layer. Passes then rewrite them. Each has a
// file in this folder, and a test on the Program's text in tests/planner/passes_test.cpp.

namespace tp_plan {

/// The passes, in the order in which they run.
enum class LoweringPass : std::uint8_t {
  // On the loops of one run of layers.
  FuseKernels,
  TpRings,
  CoverTpCollectives,
  DelayGradients,
  Prefetch,
  // On a whole stage.
  HostStalls,
  EngineMemory,
  AssignStreams,
  PlaceBuffers,
  CaptureGraphs,
};

/// Is called after each pass, with the text of the loop or the stage before and after it.
using PassObserver =
    std::function<void(LoweringPass pass, const std::string& before, const std::string& after)>;

/// `text` prints what `rewrite` changes, and is called only for an observer.
template <class Text, class Rewrite>
void run_pass(LoweringPass pass, const PassObserver* observer, const Text& text,
              const Rewrite& rewrite) {
  const std::string before = observer != nullptr ? text() : "";
  rewrite();
  if (observer != nullptr) (*observer)(pass, before, text());
}

}  // namespace tp_plan
