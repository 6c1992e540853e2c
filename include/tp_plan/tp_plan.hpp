#pragma once

#include "tp_plan/coordinator.hpp"
#include "tp_plan/custom.hpp"
#include "tp_plan/linear.hpp"
#include "tp_plan/workflows.hpp"
