#pragma once

#include <functional>

namespace tp_plan {

/// Calls `work(index)` for each index below `count`, on all of this machine's cores. An exception
/// is passed on once all calls have ended.
void for_each_in_parallel(int count, const std::function<void(int)>& work);

}  // namespace tp_plan
