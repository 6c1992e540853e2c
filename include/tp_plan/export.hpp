#pragma once

/// Marks what the shared library exports.
#define TP_PLAN_API __attribute__((visibility("default")))
