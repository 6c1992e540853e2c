#pragma once

#include <string>
#include <vector>

#include "calibration/readers/training_record.hpp"
#include "io/json.hpp"

// How a log or a trace was read, as `compare` and `calibrate` both tell it.

namespace tp_plan {

/// Sentences on which steps count and which are left out, and then the caveats.
std::vector<std::string> record_remarks(const TrainingRecord& record);

/// The record's path and kind, with each remark on a line below.
std::string record_text(const TrainingRecord& record, const std::vector<std::string>& remarks);

Json record_json(const TrainingRecord& record);

}  // namespace tp_plan
