#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <thread>

#include "tp_plan/workflows.hpp"

namespace nb = nanobind;

namespace tp_plan {
namespace {

using Flags = std::vector<std::pair<std::string, std::string>>;
using OptionalSource = std::optional<Source>;

Options options_from(const Flags& flags) {
  Options options;
  options.reserve(flags.size());
  for (const auto& [name, value] : flags) options.emplace_back(name, value);
  return options;
}

/// Marks a workflow as under way. Python kills a daemon thread that asks for the GIL after its
/// exit has begun, which aborts C++ code, so the exit first ends such workflows and waits for them.
class UnderWay {
 public:
  UnderWay() {
    raise_if_ending();
    ++count;
  }
  UnderWay(const UnderWay&) = delete;
  UnderWay& operator=(const UnderWay&) = delete;
  ~UnderWay() {
    --count;
    count.notify_all();
  }

  /// Later exit handlers, which the exiting thread calls, may still use the package.
  void raise_if_ending() const {
    if (exiting == std::thread::id() || exiting == caller_) return;
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }
  static void end_all() {
    exiting = std::this_thread::get_id();
    const nb::gil_scoped_release unlock;
    for (int left = count; left > 0; left = count) count.wait(left);
  }
  static void forget_all() { count = 0; }

 private:
  static inline std::atomic<int> count{0};
  static inline std::thread::id exiting;  // guarded by the GIL
  std::thread::id caller_ = std::this_thread::get_id();
};

/// For a call that is short enough for the exit to wait for.
struct ShortCall {
  UnderWay under_way;
  nb::gil_scoped_release unlock;
};

/// Runs a workflow without the GIL. What a signal's handler or `progress` raises ends it, and is
/// raised again here.
template <class Workflow>
Result unlocked(const nb::callable& progress, const Workflow& workflow) {
  const UnderWay under_way;
  std::exception_ptr raised;  // guarded by the GIL
  const auto has_raised = [&](const auto& python) {
    const nb::gil_scoped_acquire lock;
    try {
      if (!raised) python();
    } catch (const nb::python_error&) {
      raised = std::current_exception();
    }
    return raised != nullptr;
  };
  const Callbacks callbacks{
      [&](const std::string& message) { has_raised([&] { progress(message); }); },
      [&] {
        return has_raised([&] {
          under_way.raise_if_ending();
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
        });
      }};
  try {
    const nb::gil_scoped_release unlock;
    Result result = workflow(callbacks);
    if (!has_raised([] {})) return result;
  } catch (const std::exception&) {
    if (!raised) throw;
  }
  std::rethrow_exception(raised);
}

/// Binds a function whose last two parameters are options and callbacks.
template <class... Sources>
auto with_options(auto workflow) {
  return [workflow](const Sources&... sources, const Flags& flags, const nb::callable& progress) {
    return unlocked(progress, [&](const Callbacks& callbacks) {
      return workflow(sources..., options_from(flags), callbacks);
    });
  };
}

void define_module(nb::module_& module) {
  module.attr("version") = TP_PLAN_VERSION;
  const nb::exception<InputError> input_error(module, "InputError", PyExc_ValueError);
  const nb::exception<RunError> run_error(module, "RunError", PyExc_RuntimeError);

  nb::class_<Result>(module, "Result")
      .def_ro("ok", &Result::ok)
      .def_ro("json", &Result::json)
      .def_ro("text", &Result::text)
      .def_ro("notes", &Result::notes)
      .def_ro("file", &Result::file);
  nb::class_<Source>(module, "Source")
      .def(nb::init<std::string>())
      .def_static("from_text", &Source::from_text);

  const auto released = nb::call_guard<ShortCall>();
  const auto any = nb::arg();
  const auto or_none = nb::arg().none();
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&UnderWay::end_all));
  pthread_atfork(nullptr, nullptr, &UnderWay::forget_all);
  module.def(
      "save",
      [](std::string file, const std::filesystem::path& path) {
        Result result;
        result.file = std::move(file);
        result.save(path);
      },
      released);
  module.def("command_line", &command_line, nb::call_guard<nb::gil_scoped_release>());
  module.def("presets", &presets, released);
  module.def("inspect", &inspect, released);
  module.def(
      "compare",
      [](const Source& plan, const OptionalSource& measured, const OptionalSource& cluster,
         const Flags& flags) { return compare(plan, measured, cluster, options_from(flags)); },
      any, or_none, or_none, any, released);
  module.def(
      "compare_runs",
      [](const Source& runs, const OptionalSource& cluster, const nb::callable& progress) {
        return unlocked(progress, [&](const Callbacks& callbacks) {
          return compare_runs(runs, cluster, callbacks);
        });
      },
      any, or_none, any);
  module.def(
      "report",
      [](const Source& plan, const OptionalSource& stats, const nb::callable& progress) {
        return unlocked(progress,
                        [&](const Callbacks& callbacks) { return report(plan, stats, callbacks); });
      },
      any, or_none, any);
  module.def("export", with_options<Source>(&export_launch));
  module.def("plan", with_options<Source, Source>(&plan));
  module.def("tune", with_options<Source, Source>(&tune));
  module.def("verify", with_options<Source>(&verify));
  module.def("calibrate", with_options<Source, std::vector<Source>>(&calibrate));
  module.def("simulate", with_options<Source, OptionalSource>(&simulate), any, or_none, any, any);
  module.def("run", with_options<Source, OptionalSource>(&run), any, or_none, any, any);
}

}  // namespace
}  // namespace tp_plan

NB_MODULE(_core, module) { tp_plan::define_module(module); }  // NOLINT: nanobind's own code
