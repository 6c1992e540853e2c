#include "calibration/readers/run_stats.hpp"

#include "calibration/readers/evidence.hpp"

namespace tp_plan {

const Reader kRunStatsReader{
    .format = "stats",
    .recognises = [](const EvidenceFile& file) { return file.is_json(); },
    .read =
        [](const EvidenceFile& file, Evidence& evidence) {
          evidence.stats = read_measurements(JsonNode::parse(file.text(), file.path()));
          if (evidence.stats->timings.empty())
            throw InputError(
                file.path() + ": timings: is empty, as the run did not time its kernels",
                "run a few steps with --profile on, or give `calibrate` the plan and --step-time");
          evidence.summary = "the stats of a run";
        }};

}  // namespace tp_plan
