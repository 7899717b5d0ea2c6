// torch_sdpa_rocm._C: the dispatcher's private controls. Loading it registers the operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "asm_loader/file_check.h"
#include "launch/kernel_launch.h"
#include "overrides.h"
#include "report.h"
#include "routing.h"

namespace py = pybind11;

namespace sdpa_rocm {
namespace {

// The objects below are Python's records of the same names. The references that these functions
// keep are never dropped, since the last copy may go without the GIL.

// Converts to whatever it initialises.
struct Field {
  py::object value;

  template <typename T>
  operator T() const {
    return value.cast<T>();
  }
};

auto fields_of(py::handle record) {
  return [=](const char* name) { return Field{record.attr(name)}; };
}

template <typename Enum>
Enum named(const std::string& name, const Names& names) {
  TORCH_CHECK(contains(names, name), "sdpa_rocm: '", name, "' is none of ", c10::Join(", ", names));
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

std::vector<char> code_of(py::handle record) {
  const auto code = record.attr("code").cast<std::string>();
  return {code.begin(), code.end()};
}

Chip to_chip(py::handle record) {
  return {fields_of(record)("architecture"), fields_of(record)("shared_bytes")};
}

Kind to_kind(py::handle record) {
  const auto field = fields_of(record);
  const Names rules{"tiles",     "strides", "queue",  "after_queue",    "bias_tiles",
                    "bias_runs", "heads",   "splits", "output_columns", "ranks",
                    "row_ends",  "trim",    "single"};
  const Names depends_on = field("depends_on");
  Kind kind{field("name"),
            named<GridRule>(field("grid"), rules),
            field("is_over_keys"),
            field("is_backward"),
            contains(depends_on, "rows"),
            contains(depends_on, "scores"),
            contains(depends_on, "bias"),
            contains(depends_on, "extras")};
  if (const py::object tuned = record.attr("tuned"); !tuned.is_none()) {
    const auto list = fields_of(tuned);
    kind.tuned = Tuned{
        list("chips"),        list("dtypes"),        list("features"),     list("scorings"),
        list("before"),       list("after"),         list("head_dims"),    list("fewest_rows"),
        list("fewest_keys"),  list("most_keys"),     list("most_visible"), list("most_rows"),
        list("fewest_units"), list("slow_bias_dim"), list("adds_dq"),      list("is_latent")};
    TORCH_CHECK(!kind.is_backward || kind.tuned->chips.empty() || !kind.tuned->before.empty(),
                "sdpa_rocm: ", kind.name,
                " needs a kind before it that writes the deltas and the redo flags");
  }
  for (const py::handle splitting : record.attr("splittings")) {
    const auto part = fields_of(splitting);
    kind.splittings.push_back({part("chips"), part("rows"), part("residents"), part("balancing"),
                               part("shortest"), part("widest")});
  }
  return kind;
}

AsmKernel to_asm_kernel(py::handle record) {
  const auto field = fields_of(record);
  const AsmKind kind{field("architecture"), field("is_mi308"),    field("is_backward"),
                     field("dtype"),        field("head_dim"),    field("value_dim"),
                     field("is_causal"),    field("is_top_left"), field("is_windowed"),
                     field("is_grouped")};
  return {kind,
          field("head_dims"),
          field("tile_rows"),
          field("threads"),
          named<AsmArguments>(field("arguments"),
                              {"gfx9_forward", "gfx1250_forward", "gfx1250_packed", "backward"}),
          field("traits"),
          field("file"),
          field("function"),
          record.ptr()};
}

Cost to_cost(py::handle record) {
  const auto field = fields_of(record);
  return {field("architecture"), field("is_backward"), field("is_ours"),   field("pairs"),
          field("head_dim"),     field("tile"),        field("residents"), field("call_ns"),
          field("row_ns"),       field("part_ns"),     field("start_ns"),  field("step_ns"),
          field("edge_ns")};
}

// From a `TimedPass`.
Work to_work(py::handle record) {
  const auto field = fields_of(record);
  const double length = field("length");
  const bool is_causal = field("is_causal");
  return {field("is_backward"),
          field("is_padded"),
          field("dtype"),
          field("head_dim"),
          field("batch"),
          field("heads"),
          field("key_heads"),
          length,
          length,
          -length,
          is_causal ? 0 : length};
}

void set_python_tables(py::iterable chips, py::handle oldest_nvidia, py::iterable kinds,
                       py::iterable asm_kernels, py::iterable costs) {
  auto all = std::make_unique<Tables>();
  for (const py::handle chip : chips) all->chips.push_back(to_chip(chip));
  all->oldest_nvidia = to_chip(oldest_nvidia);
  for (const py::handle record : kinds) {
    const Kind& kind = all->kinds[record.attr("name").cast<std::string>()] = to_kind(record);
    if (kind.tuned) all->tuned_kinds.push_back(&kind);
  }
  for (const py::handle record : asm_kernels)
    all->asm_kernels.push_back(to_asm_kernel(record.inc_ref()));
  for (const py::handle record : costs) all->costs.push_back(to_cost(record));
  set_tables(all.release());
}

void set_python_kernel_source(py::function source) {
  set_kernel_source(
      [function = source.release()](const std::string& architecture,
                                    const KernelSpec& spec) -> KernelSource::result_type {
        const py::gil_scoped_acquire gil;
        const py::object kernel = function(architecture, spec.json());
        if (py::isinstance<py::str>(kernel)) return kernel.cast<Refusal>();
        const auto field = fields_of(kernel);
        return KernelImage{field("name"),
                           field("symbol"),
                           code_of(kernel),
                           field("parameters"),
                           {field("tile_rows"), field("threads"), field("shared_bytes"),
                            field("scratch_bytes"), field("has_residual")}};
      });
}

void set_python_kernel_check(py::function check) {
  set_kernel_check(
      [function = check.release()](const std::string& architecture, const KernelSpec& spec) {
        const py::gil_scoped_acquire gil;
        return function(architecture, spec.json()).cast<std::optional<Refusal>>();
      });
}

void set_python_kernel_notice(py::function notice) {
  set_kernel_notice([function = notice.release()](const std::string& architecture,
                                                  const std::vector<KernelSpec>& specs) {
    Names texts;
    for (const KernelSpec& spec : specs) texts.push_back(spec.json());
    const py::gil_scoped_acquire gil;
    function(architecture, texts);
  });
}

void set_python_asm_source(py::function source) {
  set_asm_source([function = source.release()](const AsmKernel& kernel) {
    const py::gil_scoped_acquire gil;
    const py::object file = function(py::handle(static_cast<PyObject*>(kernel.record)));
    const py::object quirks = file.attr("quirks");
    const auto refusal = file.attr("refusal").cast<std::optional<std::string>>();
    return AsmFile{kernel,
                   refusal,
                   code_of(file),
                   quirks.contains("plain_order"),
                   quirks.contains("whole_key_tiles"),
                   quirks.contains("near_keys"),
                   quirks.contains("full_width"),
                   !refusal && has_older_arguments(kernel, file.attr("code").cast<std::string>())};
  });
}

void set_python_timings_source(py::function source) {
  set_timings_source([function = source.release()](const std::string& architecture, int units) {
    const py::gil_scoped_acquire gil;
    Timings timings;
    for (const py::handle record : function(architecture, units)) {
      timings.push_back({to_work(record.attr("timed")), fields_of(record)("share")});
    }
    return timings;
  });
}

void set_python_recorder(std::optional<py::function> recorder) {
  static py::handle function;
  if (!recorder) return set_recorder(nullptr);
  function = recorder->release();
  set_recorder([](const Report& report, bool is_backward) {
    const py::gil_scoped_acquire gil;
    function(report, is_backward);
  });
}

void install_python_routing(py::function on_trace) {
  set_trace_hook([function = on_trace.release()](bool stays) {
    const py::gil_scoped_acquire gil;
    return function(stays).cast<bool>();
  });
  override_sdpa();
  override_multi_head_attention();
}

void translate_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  constexpr auto kBorrowed = py::return_value_policy::reference;
  py::register_local_exception_translator(translate_error);

  py::class_<Gpu>(module, "Gpu", py::module_local())
      .def_readonly("architecture", &Gpu::architecture)
      .def_readonly("compute_units", &Gpu::compute_units)
      .def_readonly("xcds", &Gpu::xcds)
      .def_readonly("is_mi308", &Gpu::is_mi308)
      .def_property_readonly("refusal", &architecture_refusal);
  module.def(
      "open_gpu", [](c10::DeviceIndex index) { return gpu_of({c10::kCUDA, index}); }, kBorrowed);
  module.def("open_stand_in", &open_stand_in, kBorrowed);
  module.def("absent_gpu", [](const std::string& architecture, bool is_amd, int compute_units) {
    return absent_gpu(is_amd ? Vendor::Amd : Vendor::Nvidia, architecture, compute_units);
  });
  module.def(
      "exchange_stand_in",
      [](const Gpu* gpu, uintptr_t stream) {
        const StandIn previous = exchange_stand_in({gpu, stream});
        log_overrides();
        return std::pair{previous.gpu, previous.stream};
      },
      kBorrowed);

  module.def("exchange_forced_backend", [](std::optional<std::string_view> name) {
    const auto previous = exchange_forced_backend(
        name ? std::optional(parse_backend(*name, "the backend")) : std::nullopt);
    log_overrides();
    return previous ? std::optional(name_of(*previous)) : std::nullopt;
  });

  module.def("causal_groups_together", &causal_groups_together);
  module.def("exchange_fewest_tuned_rows", &exchange_fewest_tuned_rows);
  module.def("set_kernel_source", &set_python_kernel_source);
  module.def("set_kernel_check", &set_python_kernel_check);
  module.def("set_kernel_notice", &set_python_kernel_notice);
  module.def("set_tables", &set_python_tables);
  module.def("set_recorder", &set_python_recorder);
  module.def("is_recording", &is_recording);
  module.def("install_routing", &install_python_routing);
  module.def("set_routing", &set_routing);
  module.def("routing_state", &routing_state);
  module.def("asm_file_defect", [](py::handle kernel, std::string_view image) {
    return asm_file_defect(to_asm_kernel(kernel), image);
  });
  module.def("estimate", [](const Gpu& gpu, py::handle timed, bool is_ours) {
    return estimate(gpu, to_work(timed), is_ours);
  });
  module.def("set_timings_source", &set_python_timings_source);
  module.def("set_asm_source", &set_python_asm_source);
  module.def("clear_plans", &clear_plans, py::call_guard<py::gil_scoped_release>());
}

}  // namespace sdpa_rocm
